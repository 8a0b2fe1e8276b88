"""How much of a plan runs side by side, in memory that the plan would leave spare at that time.

Small operations that run one after another leave the processor idle in between. Lanes only save
time, so after an OOM there are none.
"""

from dataclasses import replace

from oomguard._planning.plan import Plan
from oomguard._planning.situation import Situation

_UPDATE_LANES = (8, 4, 2)  # Each count takes a trace of its own, so there are few.


def with_lanes(plan: Plan, now: Situation) -> Plan:
    if now.has_failed or not now.policy.plan_ahead:
        return plan
    offload = replace(plan.offload, lanes=_update_lanes(plan, now))
    return replace(plan, offload=offload)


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
