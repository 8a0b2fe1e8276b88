"""How far a run had got when it failed. What has fitted many times does not fail for its size."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from oomguard._diagnosis.log import Log, Wording

_COUNT = r"[:=#]?(?P<count>\d{1,3}(?:,\d{3})+|\d{1,9})(?!\d|[.-]\d)"
# A step counts only beside its loss, which is printed once the step is done.
_BEFORE_A_LOSS = _COUNT + r"(?=.{0,60}(?:loss|cost|accuracy))"
_STEPS = (
    *(Wording(word, _BEFORE_A_LOSS, after="(?<!_)") for word in ("step", "iter", "iteration")),
    Wording(", step", _COUNT, after=r"loss=[\d.e-]+"),
)
_EPOCH = Wording("Epoch", r"(?P<count>\d{1,6})/\d")
_TRIAL = Wording("Trial", r"#?(?P<count>\d{1,6})(?:Complete|finish)")
_ALLOCATIONS = Wording("NumAllocs:", r"(?P<count>\d{1,19})(?=MaxAllocSize|\W|$)")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The counts that a log gives, or 0.

    Attributes:
        epoch: The epoch under way.
        run: How many models a search or a loop had started.
        step: The last step that the script printed.
        allocations: How many requests the allocator had served.
    """

    epoch: int = 0
    run: int = 0
    step: int = 0
    allocations: int = 0


def read_progress(log: Log, failure: int) -> Progress:
    """Reads the lines before the position `failure`, and the allocator's dump."""

    def counts(wording: Wording) -> Iterator[int]:
        before = (found for found in log.matches(*wording) if found.start <= failure)
        return (int(found["count"].replace(",", "")) for found in before)

    epochs, served = list(counts(_EPOCH)), log.match(*_ALLOCATIONS)
    steps = [step for wording in _STEPS for step in counts(wording)]
    resumed = log.has("Restoring parameters from", "Restored from")
    return Progress(
        epoch=epochs[-1] if epochs else 0,
        run=max([_runs(epochs), *(trial + 1 for trial in counts(_TRIAL))]),
        step=max(steps) - (min(steps) if resumed else 0) if steps else 0,
        allocations=int(served["count"]) if served else 0,
    )


def _runs(epochs: list[int]) -> int:
    """Counts the runs in a row. Workers that each print "Epoch 1" side by side count as one."""
    return 1 + sum(earlier > later == 1 for earlier, later in pairwise(epochs))
