"""What the user allows oomguard to do."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import NoReturn

from oomguard._messages import Caveat

# The run is one that plenty of memory could have given, with other seeds.
_OTHER_RANDOM_NUMBERS = ("random-draws", "other-batches")


@dataclass(frozen=True)
class Policy:
    """Remedies that keep the result are automatic. Those that change it are opt-in.

    Attributes:
        plan_ahead: Estimate the footprint, and split a batch that will not fit before trying it.
        headroom: The share of the budget that a plan leaves unused.
        accumulate: Use gradient accumulation. If false, each micro-batch makes its own update.
        min_batch_size: The smallest micro-batch to try.
        min_scale: How far images may shrink when no micro-batch fits: 0.5 allows half the side.
        cpu_fallback: Train a builder's model on the CPU when it fits only in host memory.
        recompute: Recompute activations in the backward pass, and run large tensors in chunks.
        offload: Keep slots, gradients, weights or checkpoints in host memory, if they must be.
        require_exact: Stop even for other random numbers, and overrule the opt-ins above.
        approximate: Allow micro-batches that change what is computed, as BatchNorm's do.
    """

    plan_ahead: bool = True
    headroom: float = 0.1
    accumulate: bool = True
    min_batch_size: int = 1
    min_scale: float = 1.0
    cpu_fallback: bool = False
    recompute: bool = True
    offload: bool = True
    require_exact: bool = False
    approximate: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is bool and not isinstance(getattr(self, field.name), bool):
                self._refuse(field.name, "True or False")
        if not (_is(self.headroom, numbers.Real) and 0 <= self.headroom < 1):
            self._refuse("headroom", "a share from 0 up to but not including 1, such as 0.1")
        if not (_is(self.min_batch_size, numbers.Integral) and self.min_batch_size >= 1):
            self._refuse("min_batch_size", "a whole number, 1 or more")
        if not (_is(self.min_scale, numbers.Real) and 0 < self.min_scale <= 1):
            self._refuse("min_scale", "a share above 0 and at most 1, such as 0.5")
        if self.approximate and self.require_exact:
            self._refuse("approximate", "False with `require_exact=True`, which rules it out")

    def _refuse(self, name: str, expected: str) -> NoReturn:
        raise ValueError(f"`{name}` should be {expected}. Received: {getattr(self, name)!r}")


def policy_or_default(policy: object) -> Policy:
    """Checks a `policy=` argument."""
    if policy is None:
        return Policy()
    if not isinstance(policy, Policy):
        raise TypeError(f"`policy` should be an `oomguard.Policy(...)`. Received: {policy!r}")
    return policy


def first_refused(caveats: Iterable[Caveat], policy: Policy) -> Caveat | None:
    """Returns the first of `caveats` that `policy` stops a run for."""
    grave = (it for it in caveats if policy.require_exact or it.code not in _OTHER_RANDOM_NUMBERS)
    return None if policy.approximate else next(grave, None)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
