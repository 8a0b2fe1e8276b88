"""What `configure` chose."""

from dataclasses import dataclass, field

from oomguard._sizes import format_size


@dataclass(frozen=True, kw_only=True)
class ConfiguredGpu:
    """A GPU that TensorFlow will use. A field that NVML does not report is None.

    Attributes:
        index: NVML's number, as `status` and nvidia-smi show it.
        limit: The most that TensorFlow may allocate on it, in bytes. None is TensorFlow's default.
    """

    index: int | None = None
    uuid: str | None = None
    name: str | None = None
    limit: int | None = None

    def __str__(self) -> str:
        gpu = "a GPU that NVML does not know" if self.index is None else f"GPU {self.index}"
        name = f" ({self.name})" if self.name else ""
        limit = f" up to {format_size(self.limit)}" if self.limit else ""
        return f"{gpu}{name}{limit}"


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """The settings in force after `configure`.

    Attributes:
        gpus: The GPUs in TensorFlow's order, so the first is its "GPU:0".
        cpu_limit: The cap on TensorFlow's CPU allocator, in bytes.
        notes: Each thing that was asked for and not done, with the reason.
    """

    gpus: list[ConfiguredGpu] = field(default_factory=list)
    cpu_limit: int | None = None
    allow_growth: bool = True
    soft_placement: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        if not self.gpus:
            cap = f", capped at {format_size(self.cpu_limit)}" if self.cpu_limit else ""
            return f"Using the CPU{cap}."
        growth, soft = ("on" if on else "off" for on in (self.allow_growth, self.soft_placement))
        gpus = ", ".join(map(str, self.gpus))
        return f"Using {gpus}; memory growth {growth}, soft placement {soft}."

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.notes])
