"""What the script's process and its parent tell each other across a death. No TensorFlow."""

import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

_SIZE = 1024

Ending = Literal["host", "device", "growth"]


@dataclass(frozen=True, kw_only=True)
class Orders:
    """What the parent asks of one start of the script.

    Attributes:
        parent: Its process ID.
        folder: Where this run's backups are.
        notebook: The file descriptor of the `Notebook`.
        launch: What tells this `oomguard run` from others of the same command.
        seed: What the script's random generators start from.
        may_restart: Whether a restart is left.
        headroom: The least `Policy.headroom` to use, after a death on the device.
        fatal_sizes: Pairs of a `fit`'s number and a micro-batch size that it died at.
    """

    parent: int
    folder: str
    notebook: int
    launch: str | None = None
    seed: int = 0
    may_restart: bool = True
    headroom: float = 0.0
    fatal_sizes: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Orders":
        return cls(**{**fields, "fatal_sizes": tuple(map(tuple, fields["fatal_sizes"]))})


@dataclass(frozen=True, kw_only=True)
class Notes:
    """Where the script is.

    Attributes:
        fit: How many calls of `fit` have begun.
        epoch: The epoch under way, counted from 1. It is 0 before the first; None outside `fit`.
        micro_batch_size: The size that training runs at.
        has_trained: Whether this process has finished an epoch.
        ending: Which memory ran out, if the script knows. "growth" is an exit ahead of an OOM kill.
        obstacle: Why the script must not be started again, if it must not.
    """

    fit: int = 0
    epoch: int | None = None
    micro_batch_size: int | None = None
    has_trained: bool = False
    ending: Ending | None = None
    obstacle: str | None = None

    @property
    def place(self) -> str:
        if self.epoch is None:
            return f"after fit {self.fit}" if self.fit else "before any fit"
        return (
            f"in epoch {self.epoch} of fit {self.fit}" if self.epoch else f"starting fit {self.fit}"
        )


class Notebook:
    """`Notes` in an open file that both processes have.

    Each write replaces one small block in place. So a kill cannot cut it short, and it needs no
    more space on a disk that has filled up.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self) -> Notes:
        return Notes(**json.loads(os.pread(self._descriptor, _SIZE, 0)))

    def write(self, notes: Notes) -> None:
        os.pwrite(self._descriptor, json.dumps(asdict(notes)).ljust(_SIZE).encode(), 0)

    def note(self, **changes: Any) -> None:
        self.write(replace(self.read(), **changes))
