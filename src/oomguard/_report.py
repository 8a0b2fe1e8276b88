"""The record of what oomguard did to a run."""

import json
import logging
import os
import time
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from oomguard._messages import EVENTS, Caveat, logger
from oomguard._planning.plan import Plan
from oomguard._plot import draw
from oomguard._sizes import format_size
from oomguard._summary import PlanSummary, summary_of

_MOST_READINGS = 2048


@dataclass(frozen=True)
class Event:
    """One decision.

    Attributes:
        seconds: Since the run began.
        phase: "setup", "train", "evaluate" or "predict".
        step: How many batches of that phase had finished.
        action: What was done, as a fixed word; the reference lists them.
        message: What was done and why, as logged. Its wording may change between releases.
        code: Which message it is, as a fixed word; the reference lists them.
    """

    seconds: float
    phase: str
    step: int
    action: str
    message: str
    code: str = ""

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
        scale: The side of the images trained on, as a share of the original.
        image_size: Their height and width, if they were downscaled.
        peak: The most device memory seen in use, in bytes; None if the allocator keeps no figures.
        failed_allocations: Attempts that ran out of memory.
        caveats: Each way in which the result may differ from a run with plenty of memory.
        repeated_steps: Steps that an Estimator ran again after resuming from a checkpoint.
        plan: How the largest batch last ran.
    """

    events: list[Event] = field(default_factory=list)
    scale: float = 1.0
    image_size: tuple[int, int] | None = None
    peak: int | None = None
    failed_allocations: int = 0
    caveats: list[Caveat] = field(default_factory=list)
    repeated_steps: int = 0
    plan: PlanSummary | None = None

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        self._timeline: list[Reading] = []
        self._epochs = 0

    @property
    def exact(self) -> bool:
        """Whether the result is, up to rounding, that of a run with plenty of memory."""
        return not self.caveats

    @property
    def micro_batch_size(self) -> int | None:
        """Samples in a micro-batch of the largest batch, when it last ran; its size if whole."""
        return self.plan.micro_batch_size if self.plan else None

    def to_json(self) -> str:
        """Returns the attributes and properties as a JSON object."""
        properties = {"exact": self.exact, "micro_batch_size": self.micro_batch_size}
        return json.dumps(asdict(self) | properties, indent=2)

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
        if self.plan:
            facts.append(f"{self.micro_batch_size} samples at a time")
        if self.scale != 1:
            facts.append(f"scale {self.scale:.2f}")
        if self.peak is not None:
            facts.append(f"peak {format_size(self.peak)}")
        facts.append(f"failed allocations: {self.failed_allocations}")
        return "\n  ".join([f"oomguard report: {', '.join(facts)}", *map(str, self.events)])


def report_or_new(report: object) -> Report:
    """Checks a `report=` argument."""
    if report is None:
        return Report()
    if not isinstance(report, Report):
        raise TypeError(f"`report` should be an `oomguard.Report()`. Received: {report!r}")
    return report


@dataclass
class Reporter:
    """Writes to a report, and logs each event as one line.

    Attributes:
        phase: The `phase` of the next event.
        step: Its `step`.
        replica: What its message starts with, if several replicas share the report.
    """

    report: Report = field(default_factory=Report)
    phase: str = "setup"
    step: int = 0
    replica: str | None = None
    _said: set[str] = field(default_factory=set)

    def event(self, code: str, /, **details: object) -> None:
        action, level, text = EVENTS[code]
        prefix = f"{self.replica}: " if self.replica else ""
        self._record(code, action, level, prefix + text.format(**details))

    def event_once(self, code: str, /, **details: object) -> None:
        if code not in self._said:
            self._said.add(code)
            self.event(code, **details)

    def caveats(self, *caveats: Caveat) -> None:
        """Marks the report as not exact, and logs the reasons that are new."""
        for caveat in caveats:
            if caveat not in self.report.caveats:
                self.report.caveats.append(caveat)
                self._record(caveat.code, "caveat", logging.WARNING, f"not exact: {caveat}")

    def no_estimate(self, error: Exception) -> None:
        logger.debug("could not estimate the step's memory", exc_info=error)
        self.event_once("no-estimate", error=type(error).__name__)

    def plan(self, plan: Plan) -> None:
        self.report.plan = summary_of(plan)

    def reading(self, in_use: int, peak: int, budget: int) -> None:
        """Adds a point to the plot. Of a long run's points, the higher of each pair is kept."""
        timeline = self.report._timeline
        timeline.append(Reading(time.monotonic() - self.report._started, in_use, peak, budget))
        if len(timeline) == _MOST_READINGS:
            pairs = zip(timeline[::2], timeline[1::2], strict=True)
            timeline[:] = [max(pair, key=lambda reading: reading.peak) for pair in pairs]

    def _record(self, code: str, action: str, level: int, message: str) -> None:
        seconds = round(time.monotonic() - self.report._started, 3)
        self.report.events.append(Event(seconds, self.phase, self.step, action, message, code))
        logger.log(level, "%s", self.report.events[-1])
