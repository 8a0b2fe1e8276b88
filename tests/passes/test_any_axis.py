"""Splits that start from other tensors and axes than the batch's, and loops within loops."""

import numpy as np
import pytest
import tensorflow as tf

from oomguard._coupling.partition import partition
from oomguard._execution.microbatch.chunked import Chunked
from oomguard._ir.program import LOOP, Builder
from oomguard._ir.verify import verify
from oomguard._ops.added import LITERAL
from oomguard._passes.accumulate import accumulate
from oomguard._runtime.read import read_function
from oomguard._runtime.run import Runner
from tests.support.partitioned import in_chunks, staged
from tests.support.programs import nodes_in

SAMPLES, TOKENS, WIDTH, WORDS = 4, 7, 5, 11
SHAPES = [(SAMPLES, TOKENS, WIDTH), (SAMPLES, TOKENS, WORDS), (WIDTH, WORDS)]


def language_model(x, y, kernel):
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        weights = tf.nn.softmax(tf.einsum("bqd,bkd->bqk", x, x))
        logits = tf.einsum("btd,dv->btv", tf.einsum("bqk,bkd->bqd", weights, x), kernel)
        loss = -tf.reduce_mean(y * tf.nn.log_softmax(logits))
    return [loss, *tape.gradient(loss, [x, kernel])]


@pytest.fixture(scope="module")
def job():
    """The program, its arguments, and its results."""
    arguments = [tf.random.stateless_normal(shape, [0, at]) for at, shape in enumerate(SHAPES)]
    function = tf.function(language_model, autograph=False).get_concrete_function(*arguments)
    return read_function(function.graph, compiled=False), arguments, function(*arguments)


def result_of(op, program):
    return next(node for node in program.nodes if node.op == op).outputs[0]


def assert_close(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("op", ["LogSoftmax", "Softmax"])
def test_a_split_grows_from_the_logits_or_the_scores_along_the_tokens(op, job):
    program, arguments, expected = job
    start = result_of(op, program)
    found = partition(program, SHAPES, TOKENS, start={start: 1})

    assert_close(in_chunks(program, found, arguments), expected)
    assert any(it.is_pass and start.producer in it.nodes for it in found.sections)
    assert start not in found.shapes  # It never passes between sections, so it is never whole.


def with_extents(program, extents):
    """Returns `program` with constants in place of its last inputs."""
    outer, constants = Builder(), Builder()
    inputs = [value.fresh() for value in program.inputs[: -len(extents)]]
    for value, extent in zip(program.inputs[len(inputs) :], extents, strict=True):
        constants.add(LITERAL, (), value, attributes={"value": extent}, pure=True)
    made = outer.stage(constants.program((), (it.outputs[0] for it in constants.nodes)), ())
    return outer.program(inputs, outer.inline(program, [*inputs, *made]))


def test_a_loop_over_tokens_runs_within_a_loop_over_samples(job):
    program, arguments, expected = job
    by_samples = partition(program, SHAPES, SAMPLES)
    outer = Chunked(program, by_samples.splitting({}))
    [loop] = (node for node in outer.program.nodes if node.op == LOOP)
    body, chunk = loop.bodies[0], outer.inputs(by_samples, 2, SAMPLES)
    by_tokens = partition(body, chunk, TOKENS, start={result_of("LogSoftmax", body): 1})
    inner = with_extents(*staged(body, by_tokens, [0, 3, 6, TOKENS]))

    nested = accumulate(outer.program, {loop: inner})
    verify(nested)
    given = [*arguments, np.array([0, 2, 4]), 0, *by_samples.extents(outer.found)]

    assert_close(Runner(nested)(list(map(tf.constant, given))), expected)
    loops = [node for node in nodes_in(nested) if node.op == LOOP]
    assert loops[1] in loops[0].bodies[0].nodes
