"""Where recomputation stands among the remedies. A sample takes about 25,000 bytes without it."""

from dataclasses import dataclass, replace

import pytest
from hypothesis import given

from oomguard import Policy
from oomguard._planning.memory import Costs, MemoryModel, StepPeak
from oomguard._planning.plan import Sizing, StepTraits, Stop
from oomguard._planning.planner import next_plan
from oomguard._planning.recompute.scheduler import Scheduler
from oomguard._planning.search import Terms, search
from oomguard._planning.situation import Situation
from tests.planning.test_schedules import steps, training_step

CHAIN, SAMPLE = training_step(24), 26_000
BATCH_NORM = {"why_split_is_inexact": lambda: "it has BatchNorm"}
APPROXIMATE = Policy(approximate=True)


@dataclass(frozen=True)
class Chain(Costs):
    flow: object = CHAIN
    samples_for_free: int = 1

    def step(self, plan):
        if plan.recompute:
            return StepPeak(plan.recompute.peak, plan.recompute.pool)
        return StepPeak(SAMPLE * plan.micro_batch_size)

    def scheduler(self, plan):
        sizes = {tensor: size * plan.micro_batch_size for tensor, size in self.flow.sizes.items()}
        work = max(plan.micro_batch_size, self.samples_for_free)
        operations = [replace(op, cost=op.cost * work) for op in self.flow.operations]
        return Scheduler(lambda: replace(self.flow, operations=operations, sizes=sizes))


def situation(samples_that_fit, policy=None, **traits):
    step = StepTraits(batch_size=32, can_recompute=True, **traits)
    memory = MemoryModel(Chain(), 32, 0.1)
    return Situation((), memory, int(SAMPLE * samples_that_fit), step, policy or Policy())


@pytest.mark.parametrize(
    ("now", "size", "recomputes"),
    [
        (situation(40, why_split_is_inexact=lambda: 1 / 0), 32, False),
        (situation(20), 16, False),
        (situation(0.6), 1, True),
        (situation(20, **BATCH_NORM), 32, True),
        (situation(20, why_not_split="it is stateful"), 32, True),
        (situation(20, Policy(recompute=False, approximate=True), **BATCH_NORM), 16, False),
        (situation(20, Policy(plan_ahead=False), **BATCH_NORM), 32, False),
        (situation(4.5, APPROXIMATE, **BATCH_NORM), 8, True),
        (situation(4.5, Policy(recompute=False, approximate=True), **BATCH_NORM), 4, False),
        (situation(0.6, Policy(min_scale=0.1), why_not_downscale=None), 1, True),
    ],
)
def test_the_first_plan(now, size, recomputes):
    plan = next_plan(now)

    assert (plan.micro_batch_size, bool(plan.recompute), plan.scale) == (size, recomputes, 1)


def test_micro_batches_that_recompute_grow_where_each_has_a_fixed_cost():
    def size(costs):
        plan = next_plan(replace(situation(0.9), memory=MemoryModel(costs, 32, 0.1)))
        return plan.recompute and plan.micro_batch_size

    assert [size(Chain()), size(Chain(samples_for_free=8))] == [1, 2]


@given(steps)
def test_a_budget_with_the_margin_of_the_tightest_schedule_gets_a_plan_with_its_margin(flow):
    now = situation(1, why_not_split="it is stateful")
    memory = MemoryModel(Chain(flow), 32, 0.1)
    now = replace(now, memory=memory, budget=memory.peak(memory.tightest(now.whole)))

    assert now.peak(search(now, Terms())) <= now.budget


def attempts(now):
    while not isinstance(plan := next_plan(now), Stop):
        yield plan
        now = replace(now, failed=[*now.failed, plan])
    yield plan


def test_each_failure_makes_the_schedule_tighter_before_the_batch_is_split():
    *plans, _ = attempts(situation(40, APPROXIMATE, **BATCH_NORM))
    pools = [
        plan.recompute.pool for plan in plans if plan.recompute and plan.micro_batch_size == 32
    ]
    sizes = [plan.micro_batch_size for plan in plans]

    assert len(pools) > 2 and pools == sorted(set(pools), reverse=True)
    assert sizes[: len(pools) + 1] == [32] * (len(pools) + 1) and sizes[-1] < 32


@pytest.mark.parametrize(
    ("settings", "traits"),
    [
        ({}, BATCH_NORM),
        ({"min_scale": 0.1}, BATCH_NORM | {"why_not_downscale": None}),
        ({"accumulate": False}, {}),
        ({}, {"sizing": Sizing.RESTART}),
    ],
)
def test_require_exact_stops_instead_and_what_it_advises_would_run_whole(settings, traits):
    now = situation(4.5, Policy(require_exact=True, **settings), **traits)
    *plans, stop = attempts(now)

    assert {(plan.micro_batch_size, plan.scale) for plan in plans} == {(32, 1)}
    advice = stop.advise()
    assert any("require_exact=False" in line for line in advice.fixes)
    assert advice.budget < 32 * SAMPLE / 2
    enough = next_plan(replace(now, budget=advice.budget))
    assert enough.micro_batch_size == 32 and enough.recompute


@pytest.mark.parametrize("traits", [BATCH_NORM, {"can_accumulate": False}])
def test_by_default_no_plan_changes_the_result(traits):
    *plans, stop = attempts(situation(4.5, **traits))

    assert all(plan.micro_batch_size == 32 for plan in plans)
    assert any("approximate=True" in line for line in stop.advise().fixes)


def test_approximating_replaces_an_exact_plan_only_if_that_is_over_twice_as_slow():
    def first(samples, policy):
        now = situation(samples, policy, **BATCH_NORM)
        return next_plan(replace(now, memory=MemoryModel(Chain(training_step(96)), 32, 0.1)))

    pairs = [
        [first(samples, policy) for policy in (None, APPROXIMATE)] for samples in range(8, 32, 2)
    ]
    fitting = [(exact, other) for exact, other in pairs if exact.recompute]
    assert {other == exact for exact, other in fitting} == {False, True}
    assert all(other == exact or exact.slowdown > 2 * other.slowdown for exact, other in fitting)
