"""`next_plan`: the one decision that every integration asks for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from oomguard._planning.advice import advise, allow_inexact
from oomguard._planning.last_resorts import against_the_estimate, cpu_fallback, downscale, unguarded
from oomguard._planning.offload import fetching_ahead
from oomguard._planning.plan import Advice, Plan, Stop
from oomguard._planning.search import Terms, search
from oomguard._planning.situation import Situation
from oomguard._policy import Policy
from oomguard._sizes import format_size

# With `Policy.approximate`, an exact plan gives way if it is more than this many times slower.
_WORTH_BEING_EXACT = 2


def next_plan(now: Situation) -> Plan | Stop:
    """Returns the best plan that has not failed, or why there is none.

    If the plan has another scale or device than the step, the caller moves there and asks again.

    >>> from oomguard._planning.memory import Costs, MemoryModel, StepPeak
    >>> from oomguard._planning.plan import StepTraits
    >>> class TenBytesEach(Costs):
    ...     def step(self, plan):
    ...         return StepPeak(10 * plan.micro_batch_size)
    >>> memory = MemoryModel(TenBytesEach(), batch_size=64, headroom=0.1)
    >>> now = Situation([], memory, 300, StepTraits(batch_size=64), Policy())
    >>> first = next_plan(now)
    >>> first.micro_batch_size, next_plan(replace(now, failed=[first])).micro_batch_size
    (22, 11)
    """
    plan = next((plan for plan in _candidates(now) if plan and plan not in now.failed), None)
    return fetching_ahead(_approximated_if_slow(plan, now), now) if plan else stop_for(now)


def _candidates(now: Situation) -> Iterator[Plan | None]:
    """Yields plans from the best down, or None for each kind that has none.

    Exact plans that may fail come first: a failed attempt can be undone, an inexact update cannot.
    """
    yield search(now, Terms())
    yield unguarded(now)
    yield search(now, Terms(margin=False))
    yield search(now, Terms(approximate=True))
    yield search(now, Terms(approximate=True, margin=False))
    yield downscale(now)
    yield against_the_estimate(now)
    yield cpu_fallback(now)


def _approximated_if_slow(plan: Plan, now: Situation) -> Plan:
    """Returns `plan`, or inexact micro-batches if they are allowed and much faster."""
    if not now.policy.approximate or plan.slowdown <= _WORTH_BEING_EXACT:
        return plan
    inexact = search(now, Terms(approximate=True))
    is_faster = inexact and plan.slowdown > _WORTH_BEING_EXACT * inexact.slowdown
    # `slowdown` leaves out the copies of an offload, so the faster plan must add none.
    return inexact if inexact and is_faster and inexact.offload <= plan.offload else plan


def faster_approximation(plan: Plan, now: Situation) -> Plan | None:
    """Returns what `Policy(approximate=True)` would run in place of a slow exact `plan`, if any."""
    if now.policy.approximate or now.policy.require_exact:
        return None
    other = _approximated_if_slow(plan, replace(now, policy=replace(now.policy, approximate=True)))
    return None if other is plan else other


def block_to_reserve(plan: Plan, now: Situation, reserved: int) -> int:
    """Returns the bytes that a growing pool should take in one region for `plan`, or else 0.

    A plan that needs little of the free memory finds a place however the regions fall. One that
    offloads works on a few variables at a time.
    """
    size = min(now.estimate(plan), now.budget)
    return size if size > max(now.budget / 4, reserved) and not plan.offload else 0


def is_only_smaller(plan: Plan | Stop, now: Situation) -> bool:
    """Whether `plan` only shrinks the micro-batches, which is worth trying on a suspected OOM."""
    return isinstance(plan, Plan) and plan == now.plan(plan.micro_batch_size)


def why_it_does_not_fit(now: Situation) -> str:
    """Says why no exact plan is left, as a clause."""
    if not now.sizes:
        return "the smallest micro-batch ran out of memory"
    what = (
        "the model and its update need" if now.update_is_tight else "the smallest micro-batch needs"
    )
    need, free = format_size(now.memory.estimate(now.smallest)), format_size(now.budget)
    return f"{what} about {need} with {free} free"


def stop_for(now: Situation, *, update_failed: bool = False) -> Stop:
    """Says what does not fit."""
    # A step that reaches its variables on the host has no micro-batches.
    memory, smallest = now.memory, now.whole if now.uses_the_host_within_step else now.smallest
    step = memory.step(smallest)
    return Stop(
        micro_batch_size=smallest.micro_batch_size,
        variables=memory.variables(smallest) or 0,
        step=step.live if step and memory.estimate(smallest) > now.budget else None,
        update=(memory.update(smallest) or 0) if update_failed or now.update_is_tight else None,
        advise=partial(advise, now),
    )


def refusal(reason: str, policy: Policy) -> Stop:
    """Returns the stop ahead of a step that fits, but whose result would not be exact."""
    return Stop(micro_batch_size=0, advise=lambda: Advice((allow_inexact(reason, policy),)))
