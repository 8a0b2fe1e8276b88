"""How much of a plan runs side by side, in memory that the plan would leave spare at that time.

Small operations that run one after another leave the processor idle in between. Lanes only save
time, so after an OOM there are none.
"""

from dataclasses import replace

from oomguard._planning.plan import Plan
from oomguard._planning.situation import Situation

_UPDATE_LANES = (8, 4, 2)  # Each count takes a trace of its own, so there are few.
_FORWARD_LANES = 2
# Lanes that start together leave gaps in the pool that the second pass would not.
_MOST_FORWARD_SHARE = 0.8


def with_lanes(plan: Plan, now: Situation) -> Plan:
    if now.has_failed or now.step.lanes_failed or not now.policy.plan_ahead:
        return plan
    offload = replace(plan.offload, lanes=_update_lanes(plan, now))
    return replace(plan, offload=offload, forward_lanes=_forward_lanes(plan, now))


def _forward_lanes(plan: Plan, now: Situation) -> int:
    """The first of two passes keeps no activations, and may use what the second one needs."""
    if not plan.two_pass or plan.recompute or now.peak(plan) > now.budget:
        return 1
    share = now.memory.forward_share(plan)
    return _FORWARD_LANES if share and _FORWARD_LANES * share <= _MOST_FORWARD_SHARE else 1


def _update_lanes(plan: Plan, now: Situation) -> int:
    """An update cannot be undone, so further stages of an offloaded one take only half the spare.

    That is the least of what the step needed, what is free on the device, and what is free on the
    host, where the slots' new values arrive.
    """
    stage = now.memory.update_stage(plan) if plan.offload else None
    if not stage or not (step := now.memory.step(plan)):
        return 1
    unused = now.budget - now.memory.estimate(plan, with_step=False)
    unused_on_host = now.memory.costs.host_budget - (now.memory.host(plan) or 0)
    spare = min(step.live, unused, unused_on_host)
    return next((count for count in _UPDATE_LANES if (count - 1) * stage <= spare / 2), 1)
