"""The search for a plan that fits: where the state lies, and then how the step is rewritten.

A placement says which of the slots, the gradients and the weights lie on the host. A move
rewrites the step: it splits the batch, evicts activations, cuts the input into tiles, or runs the
largest tensors in chunks. The search tries each placement, from the one that copies the least, and
takes the first move that fits. If that is slow, it takes chunks instead where they are faster.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from oomguard._planning.offload import keeping_slots_that_fit, placements
from oomguard._planning.plan import Plan
from oomguard._planning.situation import Situation
from oomguard._planning.sizes import chunk_count, largest_that_fits, micro_batch_count

# Where no micro-batch has its margin, a larger one is taken if it needs at most this factor more.
_LITTLE_MORE = 1.05
# BatchNorm's error rises quickly with fewer samples than this (Wu and He, 2018).
_ENOUGH_FOR_STATISTICS = 8
# Larger micro-batches need a tighter schedule, so they may take at most this share of the time.
_WORTH_GROWING = 0.9
_WORTH_COMPARING = 1.5  # Chunks are seldom faster than this, and take seconds to find.
_WORTH_A_SAFE_UPDATE = 1.5  # The largest slowdown accepted to reserve memory for the update.


class Terms(NamedTuple):
    """What a search may give up.

    Attributes:
        margin: Whether a plan must have its margin too, or need only its estimate.
        approximate: Whether to look among the micro-batches that change the result.
    """

    margin: bool = True
    approximate: bool = False


def search(now: Situation, terms: Terms) -> Plan | None:
    """Returns the cheapest plan that fits on these terms and has not failed, if there is one."""
    if terms.approximate and not now.avoids_splitting:
        return None
    for placed in placements(now):
        moves = [] if placed.uses_the_host_within_step else [_whole, _split, _evict, _tile]
        for move in [*moves, _chunk]:
            if (plan := move(placed, terms)) and plan not in now.failed:
                faster = None if move is _chunk else _chunks_if_faster(plan, placed, terms)
                return keeping_slots_that_fit(faster or plan, now)
    return None


def nearly_smallest(now: Situation) -> Plan | None:
    """Returns the largest micro-batches that need little more than the smallest do."""
    if not now.sizes:
        return None
    least = now.estimate(now.smallest)
    limit = max(least, min(least * _LITTLE_MORE, now.budget))
    return now.largest(now.estimate, limit) or now.smallest


def _chunks_if_faster(plan: Plan, now: Situation, terms: Terms) -> Plan | None:
    """Returns a plan with chunks, if `plan` is slow and that one is clearly faster."""
    if (slowdown := now.memory.slowdown(plan)) <= _WORTH_COMPARING or not terms.margin:
        return None
    other = _chunk(now, terms)
    is_faster = other and now.memory.slowdown(other) < slowdown * _WORTH_GROWING
    return other if is_faster and other not in now.failed else None


def _need(now: Situation, terms: Terms) -> Callable[[Plan], int]:
    """Returns the measure of a plan that must fit the budget: with its margin, or without."""
    return now.peak if terms.margin else now.estimate


def _whole(now: Situation, terms: Terms) -> Plan | None:
    """Returns the whole batch if it fits, without the analysis that a split would need."""
    is_possible = now.may_run_whole and not now.exports_gradients
    return now.whole if is_possible and _need(now, terms)(now.whole) <= now.budget else None


def _split(now: Situation, terms: Terms) -> Plan | None:
    """Returns the fewest micro-batches that fit or, with no margin, nearly the smallest."""
    if now.exports_gradients or (terms.margin and now.update_is_tight):
        return None
    if now.avoids_splitting and not terms.approximate:
        return None
    if not terms.margin:
        return nearly_smallest(now) if now.estimate(now.smallest) <= now.budget else None
    plan = now.largest(now.peak, now.budget)
    if terms.approximate:
        return _with_enough_samples(now, plan)
    return _of_one_size(now, plan) if plan and now.step.is_compiled else plan


def _of_one_size(now: Situation, plan: Plan) -> Plan:
    """Returns a few more micro-batches than `plan` has, if they are equal and so compile once."""
    samples = now.step.batch_size
    count = chunk_count(samples, micro_batch_count(samples, plan.micro_batch_size), samples)
    equal = now.plan(samples // count)
    is_possible = samples % count == 0 and equal.micro_batch_size in now.sizes
    return equal if is_possible and now.peak(equal) <= now.budget else plan


def _with_enough_samples(now: Situation, plain: Plan | None) -> Plan | None:
    """Returns `plain`, or larger micro-batches that recompute if it has too few for statistics."""
    too_few = plain.micro_batch_size if plain else 0
    if too_few >= _ENOUGH_FOR_STATISTICS:
        return plain
    smaller = now.allowed_sizes[1:]
    enough = min((size for size in smaller if size >= _ENOUGH_FOR_STATISTICS), default=math.inf)
    plans = (now.recomputing(now.plan(size)) for size in smaller if too_few < size <= enough)
    return next(filter(None, plans), plain)


def _evict(now: Situation, terms: Terms) -> Plan | None:
    """Returns a plan that runs in stages, and drops or offloads tensors between them."""
    if terms.approximate or not (now.can_recompute or now.exports_gradients):
        return None
    # An update cannot be undone, so one that takes its gradients from the host keeps its margin.
    if now.update_is_tight and (terms.margin or now.exports_gradients):
        return None
    if not terms.margin:
        return _tightest(now, terms, now.leanest_bases)
    if now.exports_gradients:
        return _fewest_exports(now)
    # Near its floor, a schedule's gaps are erratic, and the search for the cheapest can miss one.
    return _fastest_recomputing(now) or _tightest(
        now, terms, [] if now.has_failed else now.leanest_bases
    )


def _fastest_recomputing(now: Situation) -> Plan | None:
    """Returns recomputation on the smallest micro-batches, doubled while that saves time."""

    def duration(plan: Plan) -> float:
        count = micro_batch_count(now.step.batch_size, plan.micro_batch_size)
        return count * plan.recompute.duration if plan.recompute else math.inf

    best = now.recomputing(now.plan(now.exact_sizes[-1]))
    if best is None:  # A whole batch needs no sums of gradients, so it may still fit.
        return now.recomputing(now.whole)
    for size in () if now.has_failed else reversed(now.exact_sizes):
        if size >= 2 * best.micro_batch_size:
            larger = now.recomputing(now.plan(size))
            if larger is None or duration(larger) > duration(best) * _WORTH_GROWING:
                break
            best = larger
    return best


def _fewest_exports(now: Situation) -> Plan | None:
    """Returns the fewest micro-batches that fit, since each sends all its gradients to the host."""

    def staged(size: int) -> Plan | None:
        if not now.host_has_room(base := now.plan(size)):
            return None
        # A step fragments the memory that it uses. The update needs large blocks and cannot be
        # undone, so its memory is left out of the step's budget if that costs little time.
        apart = replace(now, budget=now.budget - (now.memory.update(base) or 0)).recomputing(base)
        return apart if apart and apart.slowdown <= _WORTH_A_SAFE_UPDATE else now.recomputing(base)

    if plan := staged(now.step.batch_size):
        return plan
    guess = now.step.batch_size / 4
    size = largest_that_fits(now.exact_sizes[1:], lambda size: bool(staged(size)), guess)
    return staged(size) if size else None


def _chunk(now: Situation, terms: Terms) -> Plan | None:
    """Returns a plan whose largest tensors are never whole, with any eviction that it needs."""
    if terms.approximate or (now.update_is_tight and (terms.margin or now.exports_gradients)):
        return None
    # Each micro-batch would send all its gradients to the host.
    bases = now.leanest_bases[:: -1 if now.exports_gradients else 1]
    plans = (_fastest_chunks(now, terms, base) for base in sorted(bases, key=now.memory.slowdown))
    plan = next(filter(None, plans), None)
    if not (plan and now.exports_gradients and plan.micro_batch_size < now.step.batch_size):
        return plan

    @cache
    def at(size: int) -> Plan | None:
        base = now.plan(size)
        return _fastest_chunks(now, terms, base) if now.host_has_room(base) else None

    equal = [size for size in now.exact_sizes[1:-1] if now.step.batch_size % size == 0]
    size = largest_that_fits(equal, lambda it: bool(at(it)), guess=now.step.batch_size / 2)
    return at(size) if size else plan


def _fastest_chunks(now: Situation, terms: Terms, base: Plan) -> Plan | None:
    if not terms.margin:
        return _tightest(now, terms, now.chunked(base))
    best = None
    for plan in filter(None, map(now.recomputing, now.chunked(base))):
        best = plan if not best or plan.slowdown < best.slowdown else best
        if plan.recompute and plan.recompute.slowdown <= _LITTLE_MORE:
            break  # Finer chunks could save only the time of that eviction.
    return best


def _tightest(now: Situation, terms: Terms, bases: Iterable[Plan]) -> Plan | None:
    """Returns the first of `bases` that fits, with the schedule that needs the least."""
    need = now.memory.peak if terms.margin else now.memory.estimate
    for base in bases:
        bottleneck = now.memory.bottleneck(base)
        is_worth_a_search = bottleneck and bottleneck.size < now.budget
        plan = now.memory.tightest(base) if is_worth_a_search else None
        if plan is None or need(plan) > now.budget:
            continue
        if plan.recompute and plan.recompute.pool < now.disproved_peak(base):
            return plan
    return None


def _tile(now: Situation, terms: Terms) -> Plan | None:
    """Returns the largest tiles that fit, for inference: at most half of any that failed."""
    # Overlaps cost much time, so an input that lacks only its margin is tried as it is first.
    may_fit = terms.margin and now.sizes and now.estimate(now.smallest) <= now.budget
    if may_fit or not now.tiled:
        return None
    whole = math.prod(axis.length for axis in now.step.tileable().axes)
    failed = [
        math.prod(plan.tile) if plan.tile else whole * plan.micro_batch_size / now.step.batch_size
        for plan in now.failed
    ]
    plans = {math.prod(plan.tile or ()): plan for plan in now.tiled}
    volumes = [volume for volume in plans if volume <= min(failed, default=math.inf) / 2]
    need, guess = _need(now, terms), whole * now.budget / max(now.peak(now.whole), 1)
    volume = largest_that_fits(volumes, lambda it: need(plans[it]) <= now.budget, guess)
    return plans[volume] if volume else None
