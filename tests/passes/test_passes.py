"""Each pass leaves a sound program that computes what the original does."""

from dataclasses import replace

from hypothesis import assume, given
from hypothesis import strategies as st

from oomguard._ir.program import MOVE, STAGE, Space
from oomguard._ir.verify import verify
from oomguard._passes.evict import evict
from oomguard._passes.place import place
from oomguard._passes.update import is_large, stage_update
from oomguard._planning.recompute.scheduler import Scheduler
from tests.planning.test_schedules import steps
from tests.support.programs import Builder, nodes_in, outcome, tensor, update

updates = st.builds(update, st.integers(0, 10**6), st.integers(1, 6))
stage_sizes = st.integers(1, 10**5)


def program_of(flow):
    add, made, batch = Builder(), {}, tensor(1)
    for op in flow.operations:
        inputs = [made[number] for number in op.inputs] or [batch]
        made[op.number] = add("Tanh", *inputs, shape=(flow.sizes[op.number],))
    return add.program([batch], [made[number] for number in flow.results])


@given(steps, st.floats(0.1, 1), st.sampled_from([0, 10**9]))
def test_eviction_keeps_the_result_and_holds_what_the_schedule_says(flow, share, host):
    flow = replace(flow, program=(program := program_of(flow)))
    schedule = Scheduler(lambda: flow).cheapest(int(flow.bytes_of(flow.sizes) * share), host)
    assume(schedule)
    evicted = evict(schedule)

    verify(evicted, program)
    assert outcome(evicted) == outcome(program)
    stages = [node for node in evicted.nodes if node.op == STAGE]
    assert [len(it.outputs) for it in stages] == [len(it.outputs) for it in schedule.stages]
    assert any(node.op == MOVE for node in evicted.nodes) == bool(schedule.host_bytes)


@given(updates, stage_sizes, st.booleans(), st.randoms(use_true_random=False))
def test_a_placed_update_makes_the_same_writes(case, stage_bytes, fetch_ahead, choices):
    program, is_slot = case
    staged = stage_update(program, is_slot, stage_bytes)
    movable = [slot or not it.is_resource for it, slot in zip(program.inputs, is_slot, strict=True)]
    spaces = [Space.HOST if it and choices.random() < 0.7 else Space.DEVICE for it in movable]
    placed = place(staged, spaces, fetch_ahead=fetch_ahead)

    for rewritten in (staged, placed):
        verify(rewritten, program)
        assert outcome(rewritten) == outcome(program)


@given(st.builds(update, st.integers(0, 10**6), st.integers(3, 6)))
def test_the_smallest_stages_each_touch_at_most_two_large_variables(case):
    program, is_slot = case
    for stage in stage_update(program, is_slot, stage_bytes=1).nodes:
        assert sum(map(is_large, stage.inputs)) <= 6  # Each has a gradient and a slot.


@given(updates, stage_sizes)
def test_fetching_ahead_moves_no_more(case, stage_bytes):
    program, is_slot = case
    staged = stage_update(program, is_slot, stage_bytes)
    spaces = [Space.HOST if slot else Space.DEVICE for slot in is_slot]
    plain, ahead = (place(staged, spaces, fetch_ahead=it) for it in (False, True))

    assert sum(it.op == MOVE for it in nodes_in(ahead)) == sum(
        it.op == MOVE for it in nodes_in(plain)
    )
