"""How much to offload: enough slots for the batch to run well, and the gradients if need be."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace

from oomguard._planning.plan import Offload, Plan
from oomguard._planning.situation import Situation
from oomguard._planning.sizes import largest_that_fits
from oomguard._sizes import format_size

Remedy = Callable[[Situation], Plan | None]

_WORTH_A_SAFE_UPDATE = 1.5  # The largest slowdown accepted to reserve memory for the update.
_WORTH_ANOTHER_TRY = 1 / 8  # After an OOM, offload must free this share of the budget.


def with_slots_offloaded(now: Situation, *remedies: Remedy) -> Plan | None:
    """Returns the first plan of `remedies` with slots offloaded, keeping on the device what fits.

    The plan is chosen with as many slots offloaded as possible. Offloading just enough for
    micro-batches of one sample would slow the step more than the copies do.
    """
    freed = _with_most_offloaded(now)
    if freed is None or _is_too_little(freed.step.offloaded - now.step.offloaded, now):
        return None
    plan = next(filter(None, (remedy(freed) for remedy in remedies)), None)
    if plan is None or now.failed:  # After a failure, the estimates are not trusted that far.
        return plan
    levels = [level for level in now.slot_levels if 0 < level < freed.step.offloaded]
    plans = [replace(plan, offload=Offload(level)) for level in levels]
    least = bisect_left(plans, True, key=lambda it: now.memory.peak(it) <= now.budget)
    return [*plans, plan][least]


def with_gradients_offloaded(now: Situation) -> Plan | None:
    """Returns a plan whose stages send each gradient to the host, beside all the slots."""
    freed = _with_most_offloaded(now)
    if freed is None or _is_too_little(now.memory.costs.gradients, now):
        return None
    freed = replace(freed, step=replace(freed.step, failed_pool=None))
    whole, *splits = _gradient_bases(freed)
    if now.memory.peak(whole, with_step=False) > now.budget:
        return None

    def staged(base: Plan) -> Plan | None:
        if not now.host_has_room(base):
            return None
        # A step fragments the memory that it uses. The update needs large blocks and cannot be
        # undone, so its memory is left out of the step's budget if that costs little time.
        apart = replace(freed, budget=now.budget - (now.memory.update(base) or 0)).recomputing(base)
        is_cheap = apart and apart.recompute and apart.recompute.slowdown <= _WORTH_A_SAFE_UPDATE
        return apart if is_cheap else freed.recomputing(base)

    # Each micro-batch sends all its gradients to the host, so the fewest are best.
    if plan := staged(whole):
        return plan
    bases = {base.micro_batch_size: base for base in splits}
    guess = whole.micro_batch_size / 4
    size = largest_that_fits(list(bases), lambda size: bool(staged(bases[size])), guess)
    return staged(bases[size]) if size else None


def fetching_ahead(plan: Plan, now: Situation) -> Plan:
    """Returns `plan` with its update's copies one stage ahead, if there is plenty of memory for it.

    An update cannot be undone, so the second stage's operands may take only half of what is spare,
    and nothing after an OOM.
    """
    stage = now.memory.update_stage(plan) if plan.offload and now.policy.plan_ahead else None
    if now.has_failed or not stage or not (step := now.memory.step(plan)):
        return plan
    spare = min(step.live, now.budget - now.memory.estimate(plan, with_step=False))
    return replace(plan, offload=replace(plan.offload, fetch_ahead=stage <= spare / 2))


def leanest_offloads(now: Situation) -> Iterator[Plan]:
    """Yields the plans with offload that need the least of the device, and that the host holds."""
    if freed := _with_most_offloaded(now):
        yield from (freed.smallest, freed.whole)
        whole, *splits = _gradient_bases(freed)
        for base in filter(now.host_has_room, [whole, *splits[-1:]]):
            # No plan needs less than its update, and a search for the tightest takes a while.
            if plan := now.memory.recomputing(base, now.memory.peak(base, with_step=False)):
                yield plan
                return
            yield from filter(None, [now.memory.tightest(base)])


def why_offload_was_no_help(now: Situation) -> str | None:
    """Returns a sentence for the final error, if offload was not used in full."""
    if now.step.why_not_offload:
        return f"Offload to host memory is off, because {now.step.why_not_offload}."
    if not now.policy.offload:
        return "Allow slots and gradients to be kept in host memory, with Policy(offload=True)."
    everything = replace(now.whole, offload=Offload(now.slot_levels[-1], gradients=True))
    needed = now.memory.host(everything)
    if needed is None or now.host_has_room(everything):
        return None
    return (
        f"Offloading the slots and gradients needs {format_size(needed)} of host memory, and "
        f"only {format_size(now.memory.costs.host_budget)} can be spared there."
    )


def _is_too_little(freed: int, now: Situation) -> bool:
    """Whether `freed` bytes are too few to be worth a try. After an OOM, it takes more."""
    if now.failed and all(now.peak(plan) > now.budget for plan in now.failed):
        return freed <= 0  # Plans that lacked their margin cast no doubt on the estimates.
    return freed <= (now.budget * _WORTH_ANOTHER_TRY if now.has_failed else 0)


def _with_most_offloaded(now: Situation) -> Situation | None:
    """Returns the situation with as many slots on the host as it can hold."""
    if not now.can_offload:
        return None

    def is_too_much(level: int) -> bool:
        return not now.host_has_room(replace(now.whole, offload=Offload(level)))

    count = bisect_right(now.slot_levels, False, key=is_too_much)
    return now.with_offloaded(now.slot_levels[max(count - 1, 0)])


def _gradient_bases(now: Situation) -> list[Plan]:
    """Returns the whole batch, and then its exact splits, with gradients offloaded."""
    offload = Offload(now.step.offloaded, gradients=True)
    splits = map(now.plan, now.allowed_sizes[1:])
    exact = [now.whole, *(plan for plan in splits if plan.partitioned)]
    return [replace(plan, offload=offload) for plan in exact]
