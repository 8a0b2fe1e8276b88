"""The remedies, in the order in which they are tried. Each returns a plan, or None to pass."""

import math
from collections.abc import Callable
from dataclasses import replace

from oomguard._planning.offload import Remedy, with_gradients_offloaded, with_slots_offloaded
from oomguard._planning.plan import Plan
from oomguard._planning.situation import BENEFIT_OF_DOUBT, Situation
from oomguard._planning.sizes import largest_that_fits

# Where no micro-batch fits, a larger one is still taken if it needs at most this much more.
_LITTLE_MORE = 1.05
_LEAST_SHRINK, _HALF_THE_AREA = 0.97, math.sqrt(0.5)
_SCALE_SEARCH_STEPS = 7
# BatchNorm's error rises quickly with fewer samples than this (Wu and He, 2018).
_ENOUGH_FOR_STATISTICS = 8


def whole_batch(now: Situation) -> Plan | None:
    fits = now.may_run_whole and now.peak(now.whole) <= now.budget
    return now.whole if fits else None


def micro_batches(now: Situation) -> Plan | None:
    """The fewest micro-batches that fit, unless they are inexact and recomputation is possible."""
    if now.update_is_tight or now.avoids_splitting:
        return None
    return now.largest(now.peak, now.budget)


def recompute(now: Situation) -> Plan | None:
    """The least recomputation that fits, on the smallest micro-batches that keep the result."""
    if now.update_is_tight or not now.can_recompute:
        return None
    return next(filter(None, map(now.recomputing, now.exact_bases)), None)


def exact_without_margin(now: Situation) -> Plan | None:
    """An exact plan that lacks only its margin: an OOM can be undone, an inexact update cannot."""
    if not now.avoids_splitting or (now.update_is_tight and unguarded(now)):
        return None
    return _whole_without_margin(now) or recompute_without_margin(now)


def offload_slots(now: Situation) -> Plan | None:
    return with_slots_offloaded(now, whole_batch, micro_batches, recompute)


def offload_gradients(now: Situation) -> Plan | None:
    return with_gradients_offloaded(now)


def offload_as_well(now: Situation) -> Plan | None:
    """Slot offload, combined with a remedy that lacks a margin or changes the result."""
    return with_slots_offloaded(now, exact_without_margin, inexact_micro_batches, without_margin)


def inexact_micro_batches(now: Situation) -> Plan | None:
    """The fewest micro-batches that fit, with recomputation if they would be too small without."""
    if now.update_is_tight or not now.avoids_splitting:
        return None
    plain = now.largest(now.peak, now.budget)
    too_small = plain.micro_batch_size if plain else 0
    if too_small >= _ENOUGH_FOR_STATISTICS:
        return plain
    smaller = [size for size in now.allowed_sizes if size < now.step.batch_size]
    enough = min((size for size in smaller if size >= _ENOUGH_FOR_STATISTICS), default=math.inf)
    plans = (now.recomputing(now.plan(size)) for size in smaller if too_small < size <= enough)
    return next(filter(None, plans), plain)


def unguarded(now: Situation) -> Plan | None:
    """The step as the user wrote it, if only the guard's own copies may not fit."""
    plan = now.unguarded
    if not now.step.can_run_unguarded or now.floor(plan) > now.budget:
        return None
    if now.sizes:
        # A failed update cannot be undone, so a tight one is reason enough.
        is_needed = now.update_is_tight or without_margin(now) is None
        return plan if is_needed and now.estimate(plan) <= now.budget else None
    if now.memory.estimate(plan) * BENEFIT_OF_DOUBT > now.budget:
        return None
    # The smallest micro-batch failed, so it needs at least `free - overhead`. The whole batch needs
    # that in proportion to its size, and unguarded it has all of `free`.
    free, overhead = now.budget - (now.memory.variables(plan) or 0), now.memory.costs.guard_overhead
    may_fit = (free - overhead) * now.step.batch_size <= free * now.smallest.micro_batch_size
    return plan if may_fit else None


def without_margin(now: Situation) -> Plan | None:
    """A plan whose estimate fits, though its margin does not."""
    if whole := _whole_without_margin(now):
        return whole
    return _nearly_smallest(now) if now.estimate(now.smallest) <= now.budget else None


def recompute_without_margin(now: Situation) -> Plan | None:
    """The tightest schedule, if its estimate fits."""
    for base in now.exact_bases if now.can_recompute else ():
        bottleneck = now.memory.bottleneck(base)
        is_worth_a_search = bottleneck and bottleneck.size < now.budget
        plan = now.memory.tightest(base) if is_worth_a_search else None
        if plan is None or now.memory.estimate(plan) > now.budget:
            continue
        if plan.recompute and plan.recompute.pool < now.disproved_peak(base):
            return plan
    return None


def tiles(now: Situation) -> Plan | None:
    """The largest tiles that fit, for inference: at most half the size of any that failed."""
    if not now.tiled:
        return None
    whole = math.prod(axis.length for axis in now.step.tileable().axes)
    failed = [
        math.prod(plan.tile) if plan.tile else whole * plan.micro_batch_size / now.step.batch_size
        for plan in now.failed
    ]
    plans = {math.prod(plan.tile or ()): plan for plan in now.tiled}
    volumes = [volume for volume in plans if volume <= min(failed, default=math.inf) / 2]
    guess = whole * now.budget / max(now.peak(now.whole), 1)

    def largest(need: Callable[[Plan], int]) -> Plan | None:
        volume = largest_that_fits(volumes, lambda it: need(plans[it]) <= now.budget, guess)
        return plans[volume] if volume else None

    return largest(now.peak) or largest(now.estimate)


def downscale(now: Situation) -> Plan | None:
    """The largest images that fit, if `Policy.min_scale` allows smaller ones."""
    memory, least, present = now.memory, now.policy.min_scale, now.step.scale
    if now.step.why_not_downscale or least >= present or now.policy.require_exact:
        return None

    def at(scale: float) -> Plan:
        return replace(now.smallest, scale=max(scale, least))

    def is_known(plan: Plan) -> bool:
        return None not in (memory.variables(plan), memory.step(plan))

    if now.floor(replace(at(least), guarded=not now.step.can_run_unguarded)) > now.budget:
        return None
    if not is_known(at(least)):
        return at(present * _HALF_THE_AREA)
    # An update that is tight at every size is no reason to go on shrinking.
    limit = max(now.budget, memory.peak(at(least), with_step=False))
    if now.sizes and memory.peak(now.smallest) <= limit:
        return None
    # After a failure the estimates are known to be too low, so the area is at least halved.
    low, high = least, present * (_LEAST_SHRINK if now.sizes else _HALF_THE_AREA)
    for _ in range(_SCALE_SEARCH_STEPS if low < high else 0):
        middle = (low + high) / 2
        fits = is_known(at(middle)) and memory.peak(at(middle)) <= limit
        low, high = (middle, high) if fits else (low, middle)
    return at(low)


def against_the_estimate(now: Situation) -> Plan | None:
    """The smallest plan, even if it is not expected to fit: the estimate may be wrong."""
    if now.sizes and now.floor(now.smallest) <= now.budget:
        return _nearly_smallest(now)
    is_worth_a_try = now.update_is_tight and now.floor(now.unguarded) <= now.budget
    return now.unguarded if now.step.can_run_unguarded and is_worth_a_try else None


def cpu_fallback(now: Situation) -> Plan | None:
    host = now.step.host_budget
    fits = host is not None and now.floor(now.smallest) <= host
    return replace(now.whole, cpu_fallback=True) if fits and now.policy.cpu_fallback else None


REMEDIES: tuple[Remedy, ...] = (
    whole_batch,
    micro_batches,
    recompute,
    exact_without_margin,
    offload_slots,
    offload_gradients,
    inexact_micro_batches,
    unguarded,
    without_margin,
    recompute_without_margin,
    offload_as_well,
    tiles,
    downscale,
    against_the_estimate,
    cpu_fallback,
)


def _whole_without_margin(now: Situation) -> Plan | None:
    fits = now.step.batch_size in now.sizes and now.estimate(now.whole) <= now.budget
    return now.whole if fits else None


def _nearly_smallest(now: Situation) -> Plan | None:
    """Returns the largest micro-batches that need little more than the smallest do."""
    if not now.sizes:
        return None
    least = now.estimate(now.smallest)
    return (
        now.largest(now.estimate, max(least, min(least * _LITTLE_MORE, now.budget))) or now.smallest
    )
