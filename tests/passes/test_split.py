"""Splitting plain programs into loops, and adding up their sums in place."""

import pytest

from oomguard._ir.layout import Need, Rows, Section, Split, Total
from oomguard._ir.program import LOOP, Space
from oomguard._ir.verify import verify
from oomguard._passes.accumulate import ADD_TO, NEW_TOTAL, TAKE_TOTAL, accumulate
from oomguard._passes.chunk import Chunker
from oomguard._passes.split import CHECK, Splitting, split
from tests.support.programs import Builder, nodes_in, tensor


def step(**options):
    """Returns `Neg(x^T Tanh(x))` and the `Tanh`, split: a pass for the product, and a stage."""
    add, x, rows = Builder(), tensor(8, 4), Rows(0)
    hidden = add("Tanh", x, shape=(8, 4))
    product = add("MatMul", x, hidden, shape=(4, 4))
    result, total = add("Neg", product, shape=(4, 4)), Need(product, Total.SUM)
    splits = {
        hidden.producer: Split((rows,), (rows,)),
        product.producer: Split((rows, rows), (Total.SUM,)),
    }
    sections = [
        Section(False, {}, [], [], {}),
        Section(True, splits, [Need(x, rows)], [total, Need(hidden, rows)], {total: (4, 4)}),
        Section(False, {result.producer: None}, [Need(product)], [Need(result)], {}),
    ]
    marked = {"guessed": (), **dict.fromkeys(options, (hidden,))}
    found = Splitting(sections=sections, sizes={}, tables=(), draws={}, **marked)
    return split(add.program([x], [result, hidden]), found)


def test_a_loop_has_one_body_for_chunks_of_any_size():
    program = step()
    verify(program)
    [loop] = (node for node in program.nodes if node.op == LOOP)

    assert [node.op for node in loop.bodies[0].nodes] == ["Tanh", "MatMul"]
    assert [it.traced_shape for it in loop.bodies[0].outputs] == [(4, 4), (None, 4)]
    assert [it.traced_shape for it in program.outputs] == [(4, 4), (8, 4)]


def test_rows_run_at_most_two_sums_ahead():
    add, x, rows, splits = Builder(), tensor(8, 4), Rows(0), {}
    hidden, sums = x, []
    for _ in range(5):
        hidden = add("Tanh", hidden, shape=(8, 4))
        sums.append(Need(add("L2Loss", hidden, shape=()), Total.SUM))
        splits[hidden.producer] = Split((rows,), (rows,))
        splits[sums[-1].tensor.producer] = Split((rows,), (Total.SUM,))
    body = Chunker((), {}, compiled=False).program(splits, [Need(x, rows)], sums)

    waits = [(node.name, earlier.name) for node in body.nodes for earlier in node.after]
    assert waits == [("Tanh_6", "L2Loss_1"), ("Tanh_8", "L2Loss_3")]


def test_a_guess_is_checked_before_the_next_stage():
    assert [node.op for node in step(guessed=True).nodes][-3:] == [LOOP, CHECK, "Stage"]


@pytest.mark.parametrize("options", [{}, {"on_host": True}])
def test_a_sum_is_added_in_place_and_never_leaves_its_loop(options):
    program = accumulate(step(**options), {})
    verify(program)
    [loop] = (node for node in program.nodes if node.op == LOOP)
    own = [NEW_TOTAL, "Tanh", "MatMul", ADD_TO, TAKE_TOTAL, "Neg"]

    assert [node.op for node in nodes_in(program) if not node.bodies] == own
    assert loop.outputs == program.outputs[1:]
    assert loop.outputs[0].space is (Space.HOST if options else Space.DEVICE)
