"""What earlier batches teach about later ones: their failures, and their measured peaks."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from oomguard._planning.memory import MemoryModel
from oomguard._planning.plan import Plan
from oomguard._planning.sizes import micro_batch_count
from oomguard._types import Shape

# How much more memory there must be before a size that failed is worth another try.
_RELIEF = 1.25
# A step that takes less of the budget says little about one that fills it.
_LEAST_SHARE_TO_LEARN_FROM = 1 / 16
# XLA compiles the step again for each micro-batch size, which a small saving does not repay.
_SHARE_WORTH_COMPILING = 2 / 3
_SHARE_TO_GROW_INTO = 0.9
_RUNS_WORTH_A_TRACE = 10
_SHARE_WORTH_COLLECTING = 1 / 16
# How many times too high or too low an estimate for XLA may be, before and after a correction.
XLA_DOUBT, _CORRECTED_XLA_DOUBT = 1.8, 1.2


@dataclass(frozen=True)
class Failure:
    """A micro-batch, or a stage between two passes, that ran out of memory.

    Attributes:
        budget: What was free for the step at the time.
        samples: Those of the micro-batch. A stage has none, since no smaller one would help it.
        sample_bytes: The size of each, which stands for its length or resolution.
        pool: What its schedule was expected to need, if it recomputed activations.
        stage: What the stage was expected to need.
    """

    budget: int
    samples: int = 0
    sample_bytes: float = 0
    pool: int | None = None
    stage: float = math.inf

    def rules_out(self, sample_bytes: float) -> int | None:
        """Returns how many samples of `sample_bytes` would fail, at linear or quadratic cost."""
        ratio = sample_bytes / self.sample_bytes if self.sample_bytes else 1.0
        return math.ceil(self.samples / min(ratio, ratio**2)) if ratio else None


def failed_size(failures: Sequence[Failure], sample_bytes: float) -> int | None:
    """Returns the smallest micro-batch of such samples that `failures` rule out."""
    return min(
        filter(None, (failure.rules_out(sample_bytes) for failure in failures)), default=None
    )


def failed_pool(failures: Sequence[Failure]) -> int | None:
    """Returns the smallest pool of a schedule that failed, though it was expected to fit."""
    return min((it.pool for it in failures if it.pool and it.pool <= it.budget), default=None)


def failed_stage(failures: Sequence[Failure]) -> float:
    """Returns the smallest estimate of a stage that failed."""
    return min((it.stage for it in failures), default=math.inf)


def has_eased(budget_then: int, budget_now: float) -> bool:
    """Whether enough more memory is free for a size that failed to be worth another try."""
    return budget_now > budget_then * _RELIEF


def budget_to_grow_into(budget: int) -> int:
    """Returns the part of `budget` in which a new plan must fit, to replace one that works.

    Otherwise a slight correction could tip the choice to a plan at the very edge. That saves a
    call or two if it fits, and costs ten seconds and half the micro-batch if it does not.
    """
    return int(budget * _SHARE_TO_GROW_INTO)


def is_worth_switching(batch_size: int, old: Plan, new: Plan, *, compiles: bool) -> bool:
    """Whether `new` has enough fewer micro-batches than `old` to replace it, and is guarded."""
    before, after = (micro_batch_count(batch_size, plan.micro_batch_size) for plan in (old, new))
    return new.guarded and after < before * (_SHARE_WORTH_COMPILING if compiles else 1)


def is_worth_collecting(held_by_others: float, budget: int) -> bool:
    """Whether to look for a discarded model before planning, which takes a while."""
    return held_by_others > budget * _SHARE_WORTH_COLLECTING


def runs_before_fixing_shapes(micro_batches: int) -> int:
    """Returns how many batches must run by one plan before a trace for their shape is worth it.

    It is never fewer than two, since the second one's peak may yet change the plan.
    """
    return max(math.ceil(_RUNS_WORTH_A_TRACE / micro_batches), 2)


@dataclass
class Calibration:
    """Corrects one traced step's estimates by measurement, and skips estimates that cannot matter.

    Attributes:
        correction: The last peak that was measured, or given by XLA, over its estimate.
    """

    correction: float | None = None
    _fitted: tuple[Sequence[Shape], int] | None = None
    _compiled: dict[Hashable, int | None] = field(default_factory=dict)

    def is_too_close_to_call(self, estimate: int, budget: int, *, is_split: bool) -> bool:
        """Whether to ask XLA for a step's size, which costs a compilation.

        Micro-batches ask only once: the answer corrects their estimates at every size.
        """
        if self.correction is None:
            return budget / XLA_DOUBT <= estimate <= budget * XLA_DOUBT
        doubt = _CORRECTED_XLA_DOUBT
        return not is_split and budget / doubt <= estimate * self.correction <= budget * doubt

    def compiled(self, key: Hashable, estimate: int, ask: Callable[[], int | None]) -> int | None:
        """Returns XLA's answer, which is asked for once for each `key`, and learns from it."""
        if key not in self._compiled and None not in self._compiled.values():
            self._compiled[key] = peak = ask()
            if peak:
                self.correction, self._fitted = peak / estimate, None
        return self._compiled.get(key)

    def learn(self, memory: MemoryModel, plan: Plan, measured: int, budget: int) -> None:
        """Takes the `measured` peak of `plan` into account. `memory` has the present correction."""
        step = memory.step(plan)
        # A peak no higher than the update's may be the update's, and says nothing of the step.
        if step is None or step.is_exact or measured <= (memory.update(plan) or 0):
            return
        if max(measured, step.live) >= budget * _LEAST_SHARE_TO_LEARN_FROM:
            self.correction = (self.correction or 1) * measured / step.live
            self._fitted = None

    def note_fit(self, shapes: Sequence[Shape], peak: int) -> None:
        """Remembers the peak of a batch that fits whole."""
        self._fitted = shapes, peak

    def surely_fits(self, shapes: Sequence[Shape], budget: int) -> bool:
        """Whether an earlier batch's peak shows that `shapes` fit, even with quadratic growth."""
        if self._fitted is None:
            return False
        earlier, peak = self._fitted
        growth = max(map(_growth, earlier, shapes), default=1)
        return peak <= budget if growth == 1 else peak * growth**2 <= budget / 2


def _growth(earlier: Shape, shape: Shape) -> float:
    """How many times larger `shape` is, counting only the dimensions that grew."""
    return math.prod(max(new / max(old, 1), 1) for old, new in zip(earlier, shape, strict=True))
