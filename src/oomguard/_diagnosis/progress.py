"""How far a run had got when it failed. A late failure suggests a leak, not too large a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from oomguard._diagnosis.log import Log, Wording

_COUNT = r"[:=#]?(?P<count>\d{1,3}(?:,\d{3})+|\d{1,9})(?!\d|[.-]\d)"
# A step counts only beside its loss, which is printed once the step is done.
_BEFORE_A_LOSS = _COUNT + r"(?=.{0,60}(?:loss|cost|accuracy|reward))"
_WORDS_FOR_A_STEP = ("step", "iter", "iteration", "episode")
_STEPS = (
    *(Wording(word, _BEFORE_A_LOSS, after="(?<!_)") for word in _WORDS_FOR_A_STEP),
    Wording(", step", _COUNT, after=r"loss=[\d.e-]+"),
)
_EPOCH = Wording("Epoch", r"(?P<count>\d{1,6})/(?P<total>\d{1,19})")
_OWN_EPOCH = Wording(  # as scripts print it
    "Epoch", r"[:#]?\[?(?P<count>\d{1,5})(?=[a-z,:|\]].{0,60}(?:loss|cost|acc))", after="(?<!_)"
)
_TRIAL = Wording("Trial", r"#?(?P<count>\d{1,6})(?:Complete|finish)")
_ALLOCATIONS = Wording("NumAllocs:", r"(?P<count>\d{1,19})(?=MaxAllocSize|\W|$)")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The counts that a log gives, or 0.

    Attributes:
        epoch: The epoch under way.
        is_keras: Whether Keras' `fit` printed that.
        run: How many models a search or a loop had started.
        step: The last step that the script printed.
        allocations: How many requests the allocator had served.
    """

    epoch: int = 0
    is_keras: bool = False
    run: int = 0
    step: int = 0
    allocations: int = 0


def read_progress(log: Log, failure: int) -> Progress:
    """Reads the lines before the position `failure`, and the allocator's dump."""

    def counts(wording: Wording) -> Iterator[int]:
        before = (found for found in log.matches(*wording) if found.start <= failure)
        numbers = ((int(it["count"].replace(",", "")), it["total"]) for it in before)
        # Without its white space, "epoch 1 400/900" would read as epoch 1400 of 900.
        return (count for count, total in numbers if not total or count <= int(total))

    epochs, served = list(counts(_EPOCH)), log.match(*_ALLOCATIONS)
    steps = [step for wording in _STEPS for step in counts(wording)]
    resumed = log.has("Restoring parameters from", "Restored from")
    return Progress(
        epoch=(epochs or [0, *counts(_OWN_EPOCH)])[-1],
        is_keras=bool(epochs),
        run=max([_runs(epochs), *(trial + 1 for trial in counts(_TRIAL))]),
        step=max(steps) - (min(steps) if resumed else 0) if steps else 0,
        allocations=int(served["count"]) if served else 0,
    )


def _runs(epochs: list[int]) -> int:
    """Counts the runs in a row. Workers that each print "Epoch 1" side by side count as one."""
    return 1 + sum(earlier > later == 1 for earlier, later in pairwise(epochs))
