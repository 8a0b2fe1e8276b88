"""What a diagnosis consists of."""

from dataclasses import dataclass, field
from typing import Literal

Cause = Literal[
    "gpu-busy",
    "limit-too-low",
    "model-too-large",
    "batch-too-large",
    "dataset-on-device",
    "host-memory",
    "fragmentation",
    "leak",
    "library-init",
    "unknown-oom",
    "placement",
    "not-oom",
]


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why TensorFlow failed, the numbers that show it, and what to do."""

    is_oom: bool = True
    cause: Cause
    other_causes: list[Cause] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)
    requested_bytes: int | None = None
    tensor_shape: list[int] | None = None

    def __str__(self) -> str:
        return "\n".join([self.cause, *self.evidence, *self.remedies])
