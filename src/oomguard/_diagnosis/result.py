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
    "callback",
    "unknown-oom",
    "placement",
    "not-oom",
]

_HEADLINES: dict[Cause, str] = {
    "gpu-busy": "other processes are using the GPU",
    "limit-too-low": "the memory limit that was set is too low",
    "model-too-large": "the model does not fit at any batch size",
    "batch-too-large": "the activations do not fit",
    "dataset-on-device": "a whole data set went to the device",
    "host-memory": "host memory ran out",
    "fragmentation": "enough is free, but not in one block",
    "leak": "use grows from epoch to epoch or from model to model",
    "library-init": "a CUDA library found no free memory outside TensorFlow's pool",
    "callback": "a callback needs the memory, not the training step",
    "unknown-oom": "the evidence does not say why",
    "placement": "an operation was placed on a device that cannot run it",
    "not-oom": "it failed for another reason",
}
OOM_CAUSES = [cause for cause in _HEADLINES if cause not in ("placement", "not-oom")]


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why TensorFlow failed, the numbers that show it, and what to do.

    Attributes:
        is_oom: False for the causes "placement" and "not-oom".
        cause: The likeliest cause.
        other_causes: The causes that the evidence does not rule out, likeliest first.
            "not-oom" with "unknown-oom" among these means that no cause is shown at all.
        evidence: The facts that point to the cause, a sentence each.
        remedies: What to do, best first, and how to rule out the other causes.
        requested_bytes: The size of the first allocation whose failure was fatal.
        tensor_shape: The shape of the tensor that failed.
    """

    is_oom: bool = True
    cause: Cause
    other_causes: list[Cause] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)
    requested_bytes: int | None = None
    tensor_shape: list[int] | None = None

    def __str__(self) -> str:
        verdict = "Out of memory" if self.is_oom else "Not out of memory"
        lines = [f"{verdict}: {_HEADLINES[self.cause]} ({self.cause})."]
        if self.cause == "not-oom" and "unknown-oom" in self.other_causes:
            lines = ["No cause is shown: neither a failed allocation nor another reason (not-oom)."]
        elif self.other_causes:
            lines.append(f"Also possible: {', '.join(self.other_causes)}.")
        for title, items in (("Evidence:", self.evidence), ("What to do:", self.remedies)):
            if items:
                lines += [title, *(f"  - {printable(item)}" for item in items)]
        return "\n".join(lines)


def printable(text: str) -> str:
    """Replaces control codes, which names of layers and processes could send to a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)
