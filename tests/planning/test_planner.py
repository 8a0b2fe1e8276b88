"""The planner's rules, on generated jobs whose costs are simple formulas."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomguard import Policy
from oomguard._planning import changes
from oomguard._planning.changes import with_batch, with_budget, with_policy
from oomguard._planning.memory import Costs, MemoryModel, StepPeak, workspace
from oomguard._planning.plan import Chunking, Plan, Sizing, StepTraits, Stop
from oomguard._planning.planner import block_to_reserve, faster_approximation, next_plan, stop_for
from oomguard._planning.recompute.dataflow import Bottleneck
from oomguard._planning.recompute.schedule import Schedule
from oomguard._planning.situation import Situation
from oomguard._planning.tiles import Axis, Tileable

thorough = settings(max_examples=300)


SIDE = Axis(1000, stride=4, overlap=8, most_cut=988)


@dataclass(frozen=True)
class FormulaScheduler:
    """Has a schedule for any peak from `least` to `most`, which is slower the lower that is."""

    least: int
    most: int

    @property
    def flow(self):
        return SimpleNamespace(cost=1, bottleneck=Bottleneck("an operation", self.least))

    def cheapest(self, limit, host_limit):
        peak = min(limit, self.most)
        return Schedule(peak, peak, 0, 2 - peak / self.most) if peak >= max(self.least, 1) else None

    def tightest(self, host_limit):
        return Schedule(self.least, self.least, 0, 2)


@dataclass(frozen=True)
class Formula(Costs):
    slots: int = 0
    gradients: int = 0
    sample: int | None = 10
    host_budget: int = 0
    least_share: float = 1
    weights: int = 0
    workspace: int = 0

    @property
    def guard_overhead(self):
        return self.gradients

    def variables(self, plan):
        return self.slots - plan.offload.slot_bytes - plan.offload.weight_bytes

    def weight_sizes(self, plan):
        return [self.weights // 4] * 4

    def chunking(self, plan, limits):
        return Chunking((), structure=limits.loop) if self.sample else None

    def slot_sizes(self, plan):
        return [self.slots // 4] * 4

    def host(self, plan):
        offload = plan.offload
        return offload.slot_bytes + self.gradients * offload.gradients + offload.weight_bytes

    def step(self, plan):
        if self.sample is None:
            raise ValueError("an op that cannot be sized")
        if plan.recompute:
            return StepPeak(plan.recompute.peak)
        samples = math.prod(plan.tile) / SIDE.length if plan.tile else plan.micro_batch_size
        return StepPeak(self.gradients + round(self.sample * samples * plan.scale**2))

    def scheduler(self, plan):
        held = 0 if plan.offload.gradients else self.gradients
        activations = self.sample * plan.micro_batch_size
        least = round(activations * self.least_share)
        if plan.chunking:  # A quarter of the largest operation cannot be cut.
            least = min(least, max(plan.chunking.structure, least // 4))
        return FormulaScheduler(held + least, held + activations)

    def update(self, plan):
        if plan.offload.row_bytes:
            return self.gradients * (not plan.offload.gradients) + 6 * plan.offload.row_bytes
        return self.gradients // 4 if plan.offload.gradients else 2 * self.gradients

    def update_stage(self, plan):
        return self.gradients // 4

    def freed_early(self, plan):
        return self.gradients // 2


def situation(costs, budget, step, policy=None):
    policy = policy or Policy()
    if step.can_accumulate and step.why_split_is_inexact() is None:
        step = replace(step, exact_passes=lambda: 1)
    if step.tileable() is None:  # Only a forward pass is tiled, and that has no other remedy.
        tileable = Tileable([Axis(step.batch_size, most_cut=step.batch_size - 1), SIDE])
        forward = {"can_recompute": False, "why_not_offload": "it has no update"}
        step = replace(step, tileable=lambda: tileable, **forward)
    step = replace(step, can_stream=step.can_chunk and policy.recompute)
    return Situation((), MemoryModel(costs, step.batch_size, policy.headroom), budget, step, policy)


amounts = st.integers(0, 2000)
hosts = amounts | st.just(10**6)
situations = st.builds(
    situation,
    st.builds(Formula, amounts, amounts, st.none() | amounts, hosts, st.floats(0.02, 1), amounts),
    st.integers(0, 20_000),
    st.builds(
        StepTraits,
        batch_size=st.integers(1, 300),
        sizing=st.sampled_from(Sizing),
        why_not_split=st.sampled_from([None, None, "it is stateful"]),
        why_not_offload=st.sampled_from([None, "it runs eagerly"]),
        can_recompute=st.booleans(),
        can_chunk=st.booleans(),
        goes_on=st.sampled_from([False, False, False, True]),
        why_split_is_inexact=st.sampled_from([lambda: None, lambda: "it has BatchNorm"]),
        tileable=st.sampled_from([Tileable, Tileable, Tileable, lambda: None]),
        can_accumulate=st.booleans(),
        must_accumulate=st.booleans(),
        can_run_unguarded=st.booleans(),
        why_not_downscale=st.sampled_from([None, "it has no images"]),
        host_budget=st.none() | st.integers(0, 20_000),
    ),
    st.builds(
        Policy,
        plan_ahead=st.booleans(),
        headroom=st.floats(0, 0.9),
        accumulate=st.booleans(),
        min_batch_size=st.integers(1, 20),
        min_scale=st.just(1.0) | st.floats(0.05, 1),
        cpu_fallback=st.booleans(),
        offload=st.booleans(),
        approximate=st.booleans(),
        recompute=st.booleans(),
    ),
)


def attempts(now):
    """Yields each plan, with its situation, as an integration gets them if every one fails."""
    while not isinstance(plan := next_plan(now), Stop):
        yield plan, now
        if plan.scale != now.step.scale:
            now = replace(now, step=replace(now.step, scale=plan.scale))
        elif plan.cpu_fallback != now.step.cpu_fallback:
            step = replace(now.step, cpu_fallback=True, host_budget=None)
            now = replace(now, step=step, budget=now.step.host_budget)
        else:
            step = replace(now.step, offloaded=plan.offload.slot_bytes)
            now = replace(now, step=step, failed=[*now.failed, plan])


def moves_of(plan, now):
    is_split = plan.micro_batch_size < now.step.batch_size and not plan.tile
    made = {
        "split": is_split,
        "evict": plan.recompute and plan.recompute.evicts,
        "tile": plan.tile,
        "chunk": plan.chunking,
        "rows": plan.offload.row_bytes,
        "weights": plan.offload.weight_bytes,
        "slots": plan.offload.slot_bytes,
        "gradients": plan.offload.gradients,
        "inexact": is_split and now.step.why_split_is_inexact(),
        "no-margin": now.estimate(plan) <= now.budget < now.peak(plan),
        "unguarded": not plan.guarded,
        "downscale": plan.scale < now.step.scale,
        "cpu": plan.cpu_fallback,
    }
    return {name: bool(is_made) for name, is_made in made.items()}


def test_the_generated_jobs_reach_each_kind_of_move():
    seen = Counter()

    @settings(max_examples=1000)
    @given(situations)
    def count(start):
        for attempt in attempts(start):
            seen.update(moves_of(*attempt))

    count()
    assert all(seen.values()), seen


@thorough
@given(situations)
def test_an_update_within_the_step_is_offloaded_only_by_the_rewrite_for_it(start):
    for plan, now in attempts(replace(start, step=replace(start.step, goes_on=True))):
        runs_here = (plan.scale, plan.cpu_fallback) == (now.step.scale, now.step.cpu_fallback)
        if plan.offload and plan.guarded and runs_here:
            assert plan.chunking and plan.micro_batch_size == now.step.batch_size


@pytest.mark.parametrize(("offloaded", "smallest"), [(0, 1), (500, 12)])
def test_a_stop_blames_the_smallest_batch_that_could_have_run(offloaded, smallest):
    traits = StepTraits(batch_size=12, goes_on=True, offloaded=offloaded)

    assert stop_for(situation(Formula(sample=100), 50, traits)).micro_batch_size == smallest


@pytest.mark.parametrize(
    ("samples", "is_compiled", "size"), [(128, False, 19), (128, True, 16), (127, True, 19)]
)
def test_xla_gets_micro_batches_of_one_size_if_a_few_more_give_that(samples, is_compiled, size):
    traits = StepTraits(batch_size=samples, is_compiled=is_compiled)

    assert next_plan(situation(Formula(sample=100), 2300, traits)).micro_batch_size == size


@dataclass(frozen=True)
class Priced(Formula):
    """Its chunks take `in_chunks` times as long. If it is recurrent, so does each micro-batch."""

    in_chunks: float = 1
    is_recurrent: bool = False

    def splitting(self, plan):
        return math.ceil(32 / plan.micro_batch_size) if self.is_recurrent else 1

    def scheduler(self, plan):
        found = super().scheduler(plan)
        if plan.chunking:
            cost, found = self.in_chunks, FormulaScheduler(1, 1)
            flow = SimpleNamespace(cost=cost, bottleneck=found.flow.bottleneck)
            return SimpleNamespace(flow=flow, cheapest=found.cheapest, tightest=found.tightest)
        return found


def priced(why_inexact=None, policy=None, **costs):
    traits = StepTraits(
        batch_size=32, can_recompute=True, can_chunk=True, why_split_is_inexact=lambda: why_inexact
    )
    return situation(Priced(sample=100, **costs), 1000, traits, policy)


@pytest.mark.parametrize(
    ("now", "size", "has_chunks"),
    [
        (priced(in_chunks=1.3), 8, False),
        (priced(in_chunks=1.3, is_recurrent=True), 32, True),
        (priced(in_chunks=5, is_recurrent=True), 8, False),
        (priced("it has BatchNorm", least_share=0.1, in_chunks=1.2), 32, True),
        (priced("it has BatchNorm", least_share=0.1, in_chunks=5), 32, False),
    ],
)
def test_chunks_replace_a_slow_plan_only_where_they_are_faster(now, size, has_chunks):
    plan = next_plan(now)

    assert (plan.micro_batch_size, bool(plan.chunking)) == (size, has_chunks)


@pytest.mark.parametrize(
    ("slowdown", "policy", "is_named"),
    [(20, None, True), (1.5, None, False), (20, Policy(require_exact=True), False)],
)
def test_a_slow_exact_plan_is_taken_and_a_much_faster_inexact_one_named(slowdown, policy, is_named):
    now = priced("it has BatchNorm", policy, in_chunks=slowdown)
    plan = next_plan(now)

    assert (plan.micro_batch_size, plan.slowdown) == (32, slowdown)
    assert bool(faster_approximation(plan, now)) == is_named


@pytest.mark.parametrize(
    ("moves", "costs"),
    [
        ("split evict", Formula(sample=1000, least_share=0.1)),
        ("split slots", Formula(slots=4000, sample=100)),
        ("split evict slots", Formula(slots=4000, sample=1000, least_share=0.1)),
        ("split evict gradients", Formula(gradients=1000, sample=1000, least_share=0.1)),
        (
            "split evict slots gradients no-margin",
            Formula(slots=4000, gradients=1000, sample=1000, least_share=0.48),
        ),
        ("split evict gradients rows", Formula(gradients=4000, sample=1000, least_share=0.1)),
        ("split evict chunk", Formula(sample=1000)),
        ("evict chunk gradients weights", Formula(gradients=100, sample=9000, weights=10**5)),
    ],
)
def test_moves_combine(moves, costs):
    step = StepTraits(batch_size=17, can_recompute=True, why_not_offload=None)
    step = replace(step, can_chunk="chunk" in moves)
    now = situation(replace(costs, host_budget=10**6), 500, step)
    made = moves_of(next_plan(now), now)

    assert {name for name in made if made[name]} == set(moves.split())


@thorough
@given(situations)
def test_it_terminates_and_never_repeats_a_failed_plan(start):
    for count, (plan, now) in enumerate(attempts(start)):
        assert count < 200
        assert plan not in now.failed


@thorough
@given(situations)
def test_it_respects_the_policy_and_the_step(start):
    policy, step = start.policy, start.step
    for plan, _ in attempts(start):
        is_split = plan.micro_batch_size < step.batch_size and not plan.tile
        assert plan.tile or min(policy.min_batch_size, step.batch_size) <= plan.micro_batch_size
        assert not plan.chunking or (plan.recompute and step.can_chunk and policy.recompute)
        is_staged_anyway = plan.offload.gradients or plan.chunking
        assert not plan.recompute or is_staged_anyway or start.can_recompute
        assert not (is_split and step.why_split_is_inexact()) or start.why_split_is_refused is None
        assert plan.micro_batch_size <= step.batch_size
        assert (1 if step.why_not_downscale else policy.min_scale) <= plan.scale <= 1
        assert not plan.cpu_fallback or (policy.cpu_fallback and step.host_budget is not None)
        assert plan.guarded or (step.can_run_unguarded and not is_split)
        assert not plan.offload or (policy.offload and plan.guarded)
        assert not (replace(plan.offload, weight_bytes=0) and step.why_not_offload)
        assert not plan.offload.weight_bytes or (plan.chunking and not is_split)
        assert start.memory.costs.host(plan) <= start.memory.costs.host_budget
        assert not (is_split and step.why_not_split)
        if is_split:
            wanted = policy.accumulate or step.must_accumulate
            assert plan.accumulate == (wanted and step.can_accumulate)
            is_asked_for = policy.approximate or not wanted or step.sizing is Sizing.RESTART
            assert plan.accumulate or is_asked_for
        if step.sizing is Sizing.EQUAL and is_split:
            assert step.batch_size % plan.micro_batch_size == 0


@thorough
@given(situations)
def test_it_changes_the_result_only_when_no_exact_plan_is_expected_to_fit(start):
    for plan, now in attempts(start):
        if (plan.scale, plan.cpu_fallback) != (now.step.scale, now.step.cpu_fallback):
            assert not any(now.estimate(now.plan(size)) <= now.budget for size in now.sizes)


@thorough
@given(situations)
def test_the_first_plan_has_the_fewest_micro_batches_that_leave_the_headroom(now):
    fitting = [size for size in now.sizes if now.peak(now.plan(size)) <= now.budget]
    if fitting and not now.avoids_splitting:
        plan = next_plan(now)
        variables = now.memory.variables(plan)
        assert plan == now.plan(max(fitting))
        assert (
            now.estimate(plan) - variables
            <= (now.budget - variables) * (1 - now.policy.headroom) + 1
        )


@given(situations)
def test_without_planning_ahead_the_size_of_the_step_plays_no_part(now):
    policy = replace(now.policy, plan_ahead=False, min_scale=1.0)
    # Offloaded gradients need a schedule, which is always made from the step's sizes.
    costs = (replace(now.memory.costs, sample=it, host_budget=0) for it in (1, 10**9))
    small, large = (next_plan(situation(it, now.budget, now.step, policy)) for it in costs)

    assert small == large or isinstance(small, Stop) is isinstance(large, Stop) is True


@thorough
@given(situations)
def test_each_fix_that_a_stop_advises_gives_a_plan_with_its_margin(start):
    now = with_policy(start, plan_ahead=True)
    if not isinstance(stop := next_plan(now), Stop):
        return
    advice = stop.advise()
    changed = [with_budget(now, advice.budget)] if advice.budget else []
    changed += [with_batch(now, advice.batch_size)] if advice.batch_size else []
    for written in re.findall(r"Policy\((.*?)\)", " ".join(advice.fixes)):
        changed.append(with_policy(now, **eval(f"dict({written})")))
    for other in changed:
        plan = next_plan(other)
        assert plan.cpu_fallback or not plan.guarded or other.estimate(plan) <= other.budget


def test_a_change_that_there_was_no_time_to_check_is_left_out(monkeypatch):
    stop = next_plan(situation(Formula(slots=500, gradients=400), 1000, StepTraits(batch_size=8)))

    assert stop.advise().budget
    monkeypatch.setattr(changes, "_SECONDS_FOR_A_SEARCH", 0)
    assert not stop.advise().budget


@pytest.mark.parametrize(("least", "is_tried"), [(0, True), (900, True), (1100, False)])
def test_a_job_far_over_the_budget_is_tried_unless_it_is_certain_to_fail(least, is_tried):
    step = StepTraits(batch_size=1, least_needed=lambda: least)

    assert isinstance(next_plan(situation(Formula(sample=4000), 1000, step)), Plan) == is_tried
    assert isinstance(next_plan(situation(Formula(sample=1400), 1000, step)), Plan)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_with_no_estimate_halving_finds_a_size_in_logarithmic_time(size, largest):
    start = situation(Formula(sample=None), 100, StepTraits(batch_size=size))
    plan, now = next(pair for pair in attempts(start) if pair[0].micro_batch_size <= largest)

    assert len(now.failed) <= math.ceil(math.log2(size))
    assert plan.micro_batch_size >= min(size, largest) / 3


def test_the_margin_is_applied_once():
    class Uncertain(Costs):
        def step(self, plan):
            return StepPeak(1000, uncertainty=1.25)

    assert [MemoryModel(Uncertain(), 8, it).peak(Plan(8)) for it in (0.1, 0.5)] == [1250, 2000]


def test_a_size_from_xla_gets_a_margin_only_if_split_or_if_the_user_asks_for_more():
    class Compiled(Costs):
        def step(self, plan):
            return StepPeak(900, is_exact=True)

    def peak(size, headroom):
        return MemoryModel(Compiled(), 8, headroom).peak(Plan(size))

    assert [peak(8, 0.1), peak(4, 0.1), peak(8, 0.6)] == [900, 1000, 1800]


@given(situations, amounts)
def test_a_growing_pool_reserves_no_more_than_is_free_and_no_size_twice(now, reserved):
    size = block_to_reserve(now.whole, now, reserved)

    assert size == 0 or reserved < size <= min(now.budget, now.estimate(now.whole))
    assert block_to_reserve(now.whole, now, max(size, reserved)) == 0


def test_a_cost_that_cannot_be_estimated_is_unknown_and_reported():
    errors = []
    memory = MemoryModel(Formula(sample=None), 8, 0.1, errors.append)

    assert memory.step(Plan(8)) is None and len(errors) == 1


def test_an_update_that_does_not_fit_is_not_blamed_on_the_batch():
    stop = next_plan(situation(Formula(slots=500, gradients=400), 1000, StepTraits(batch_size=8)))

    assert stop.update == 800 and not stop.advise().batch_size
    assert 1 <= stop.advise().budget / (500 + 800 / 0.9) <= 1.06


def test_only_as_many_slots_are_offloaded_as_the_whole_batch_needs():
    costs = Formula(slots=4000, gradients=100, sample=50, host_budget=10**6)
    step = StepTraits(batch_size=8, why_not_offload=None)
    plans = [next_plan(situation(costs, budget, step)) for budget in (4600, 3600, 2000, 600)]

    assert [plan.offload.slot_bytes for plan in plans] == [0, 1000, 3000, 4000]
    assert {plan.micro_batch_size for plan in plans} == {8}


def test_an_offloaded_update_fetches_ahead_in_spare_memory_but_not_after_a_failure():
    step = StepTraits(batch_size=8, why_not_offload=None)

    def fetches_ahead(sample, **traits):
        costs = Formula(slots=40_000, gradients=400, sample=sample, host_budget=10**6)
        budget = round(max(400 + 8 * sample, 800) / 0.89)
        return next_plan(situation(costs, budget, replace(step, **traits))).offload.fetch_ahead

    assert [fetches_ahead(sample) for sample in (1, 100)] == [False, True]
    assert not fetches_ahead(400, failed_size=64)


def test_slots_too_small_to_matter_are_not_offloaded_after_a_failure():
    costs = Formula(slots=40, gradients=20, host_budget=10**6)
    start = situation(costs, 10_000, StepTraits(batch_size=8, why_not_offload=None))

    assert not any(plan.offload for plan, _ in attempts(start))


def test_an_offload_with_its_margin_comes_before_a_plan_without():
    costs = Formula(slots=400, gradients=20, sample=1110, host_budget=10**6)
    coupled = {"can_recompute": True, "why_split_is_inexact": lambda: "it has BatchNorm"}
    now = situation(costs, 10_000, StepTraits(batch_size=8, why_not_offload=None, **coupled))
    plan = next_plan(now)

    assert now.estimate(now.whole) < now.budget < now.peak(now.whole)
    assert (plan.micro_batch_size, plan.offload.slot_bytes) == (8, 300)


def test_gradients_are_offloaded_at_a_size_that_does_not_divide_the_batch():
    costs = Formula(gradients=2000, sample=100, host_budget=10**6)
    plan = next_plan(situation(costs, 700, StepTraits(batch_size=17, why_not_offload=None)))

    assert plan.offload.gradients and plan.micro_batch_size == 6


def test_a_remedy_leaves_the_libraries_their_workspace_and_a_whole_batch_is_not_split_for_it():
    def size_in(budget, **costs):
        step = StepTraits(batch_size=100)
        return next_plan(situation(Formula(**costs), budget, step)).micro_batch_size

    assert size_in(1200, workspace=300) == 100
    assert size_in(600, workspace=300) == size_in(300) < size_in(600)


def test_only_xla_and_convolutions_need_a_workspace():
    sizes = [
        workspace({kind}, compiled=xla, budget=2**30)
        for kind, xla in [("MatMul", False), ("MatMul", True), ("DepthwiseConv2dNative", False)]
    ]

    assert sizes == [0, 2**26, 2**26]


@dataclass(frozen=True)
class OneHugeGradient(Formula):
    """Its gradient fits only in chunks, and the activations of a micro-batch cannot be cut."""

    def scheduler(self, plan):
        least = self.sample * plan.micro_batch_size + (0 if plan.chunking else self.gradients)
        return FormulaScheduler(least, least)


def test_chunks_that_export_their_gradients_take_the_fewest_equal_micro_batches_that_fit():
    costs = OneHugeGradient(gradients=4000, sample=50, host_budget=10**6)
    step = StepTraits(batch_size=128, can_recompute=True, can_chunk=True, why_not_offload=None)
    plan = next_plan(situation(costs, 2000, step))

    assert plan.chunking and plan.offload.gradients and plan.micro_batch_size == 32
