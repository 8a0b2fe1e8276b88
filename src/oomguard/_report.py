"""The record of what oomguard did to a run."""

import json
import logging
import os
import time
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from oomguard._messages import logger
from oomguard._plot import draw
from oomguard._sizes import format_size

_MOST_READINGS = 2048


@dataclass(frozen=True)
class Event:
    """One decision.

    Attributes:
        seconds: Since the run began.
        phase: "setup", "train", "evaluate" or "predict".
        step: How many batches of that phase had finished.
        action: What was done, as a fixed word; the reference lists them.
        message: What was done and why, as logged.
    """

    seconds: float
    phase: str
    step: int
    action: str
    message: str

    def __str__(self) -> str:
        when = self.phase if self.phase == "setup" else f"{self.phase} step {self.step}"
        return f"{when}: {self.message}"


class Reading(NamedTuple):
    """Device memory at one moment, in bytes. `peak` is the most that a recent step used."""

    seconds: float
    in_use: int
    peak: int
    budget: int


@dataclass
class Report:
    """What was done to keep a run alive, and whether the result is the one that was asked for.

    Attributes:
        events: The decisions, in order.
        piece_size: Samples per piece of the largest batch, when it last ran; its size if whole.
        scale: The side of the images trained on, as a share of the original.
        image_size: Their height and width, if they were downscaled.
        peak: The most device memory seen in use, in bytes; None if the allocator keeps no figures.
        failed_allocations: Attempts that ran out of memory.
        caveats: Each way in which the result may differ from a run with plenty of memory.
        repeated_steps: Steps that an Estimator ran again after resuming from a checkpoint.
    """

    events: list[Event] = field(default_factory=list)
    piece_size: int | None = None
    scale: float = 1.0
    image_size: tuple[int, int] | None = None
    peak: int | None = None
    failed_allocations: int = 0
    caveats: list[str] = field(default_factory=list)
    repeated_steps: int = 0

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        self._timeline: list[Reading] = []

    @property
    def exact(self) -> bool:
        """Whether the result is, up to rounding, that of a run with plenty of memory."""
        return not self.caveats

    def to_json(self) -> str:
        """Returns the attributes above, and `exact`, as a JSON object."""
        fields: dict[str, Any] = {**asdict(self), "exact": self.exact}
        return json.dumps(fields, indent=2)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws memory against the budget over time, with each decision marked.

        Returns a Matplotlib figure, and saves it to `path` if given. Needs `oomguard[plot]`.
        """
        figure = draw(self._timeline, [(e.seconds, e.action, e.message) for e in self.events])
        if path is not None:
            figure.savefig(path)
        return figure

    def __str__(self) -> str:
        facts = ["exact" if self.exact else "not exact"]
        if self.piece_size is not None:
            facts.append(f"pieces of {self.piece_size}")
        if self.scale != 1:
            facts.append(f"scale {self.scale:.2f}")
        if self.peak is not None:
            facts.append(f"peak {format_size(self.peak)}")
        facts.append(f"failed allocations: {self.failed_allocations}")
        return "\n  ".join([f"oomguard report: {', '.join(facts)}", *map(str, self.events)])


def record(
    report: Report,
    action: str,
    message: str,
    *,
    phase: str = "setup",
    step: int = 0,
    level: int = logging.WARNING,
) -> None:
    """Adds a decision to `report` and logs it as one line."""
    event = Event(round(time.monotonic() - report._started, 3), phase, step, action, message)
    report.events.append(event)
    logger.log(level, "%s", event)


def record_reading(report: Report, in_use: int, peak: int, budget: int) -> None:
    """Adds a point to the plot. Of a long run's points, the higher of each pair is kept."""
    timeline = report._timeline
    timeline.append(Reading(time.monotonic() - report._started, in_use, peak, budget))
    if len(timeline) == _MOST_READINGS:
        pairs = zip(timeline[::2], timeline[1::2], strict=True)
        timeline[:] = [max(pair, key=lambda reading: reading.peak) for pair in pairs]


def record_caveat(report: Report, caveat: str, *, phase: str = "setup", step: int = 0) -> None:
    """Marks `report` as not exact, saying each reason once."""
    if caveat not in report.caveats:
        report.caveats.append(caveat)
        record(report, "caveat", f"not exact: {caveat}", phase=phase, step=step)
