"""Every rule's factors, against the operation itself: whole, and in chunks along each factor."""

import inspect
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pytest
import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat
from oomguard._coupling.partition import partition_by
from oomguard._coupling.placement import Placement
from oomguard._coupling.shapes import Shapes
from oomguard._coupling.splits import split_along
from oomguard._ir.layout import Rows
from oomguard._ir.program import Builder, Node
from oomguard._ir.walk import reach
from oomguard._ops import variables
from oomguard._ops.added import RANDOM_PART, SQUEEZE_AXES
from oomguard._ops.factors import Call, UnknownError
from oomguard._ops.recurrent import CUDNN_RNN_GRADIENTS, CUDNN_RNNS
from oomguard._ops.rule import OpRule
from oomguard._ops.rules import FAMILIES, RULES, rule_of
from oomguard._runtime.emit import function_of
from oomguard._runtime.read import read_function
from tests.ops.examples import DIFFERENTIATED, ELEMENTWISE, FORWARD, SAMPLES
from tests.support.partitioned import in_chunks, streams_for

pytestmark = pytest.mark.any_version
EXAMPLES = DIFFERENTIATED | FORWARD


@cache
def traced(name):
    """Returns the example's program, with its gradients if it has any, and its arguments."""
    example, random = EXAMPLES[name], np.random.default_rng(0)
    shapes = [it.default for it in inspect.signature(example).parameters.values()]
    arguments = [tf.constant(random.uniform(0.05, 0.95, shape), tf.float32) for shape in shapes]

    def step(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors if name in DIFFERENTIATED else ())
            result = example(*tensors)
        if name not in DIFFERENTIATED:
            return result
        return result, tape.gradient(result, tensors, tf.sin(result))

    if (
        name == "loop"
    ):  # As in a step. With a static batch size, its gradient starts from a constant.
        shapes = [[None if it == SAMPLES else it for it in shape] for shape in shapes]
    function = tf.function(step, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))
    return read_function(function.graph, compiled=False), [*arguments, *function.captured_inputs]


def ending_with(node, program):
    """Returns the part of `program` that computes the results of `node`, its last node."""
    needed, new = reach([node], Node.predecessors), Builder()
    values = {value: value.fresh() for value in program.inputs}
    inputs = list(values.values())
    for it in filter(needed.__contains__, program.nodes):
        values.update(
            zip(it.outputs, new.copy(it, map(values.get, it.inputs)).outputs, strict=True)
        )
    # BatchNorm's further results are private, and differ from one run to the next.
    results = node.outputs[:3] if "BatchNorm" in node.op else node.outputs
    return new.program(inputs, map(values.get, results))


def splits_of(node, shapes):
    """Yields a split for each of the node's factors that its shapes allow."""
    with suppress(UnknownError):
        for factor in rule_of(node).factors(Call(node, shapes)):
            masks = {None, factor.selection}
            for (slot, axis), blocks, mask in product(factor.axes.items(), (1, 2, 3), masks):
                if split := split_along(node, shapes, factor, slot, Rows(axis, blocks, mask)):
                    yield split
                    break


def placements(name):
    """Yields each way in which the example is split: one node along one factor."""
    whole, arguments = traced(name)
    inputs = [tuple(it.shape) for it in arguments]
    seen = set()
    for node in whole.nodes:
        kind = node.signature, *(it.traced_shape for it in node.inputs)
        is_elsewhere = rule_of(node).is_elementwise and name not in (node.op, "broadcasts")
        if is_elsewhere or (name in ELEMENTWISE and node.op != name) or kind in seen:
            continue
        seen.add(kind)
        shapes = Shapes.infer(ending_with(node, whole), inputs, SAMPLES)
        for split in splits_of(shapes.program.nodes[-1], shapes):
            placement = Placement(shapes)
            placement.splits = {shapes.program.nodes[-1]: split}
            yield placement


def placements_with_bodies(name):
    """Lists exist only around loops and branches, so these examples are split as a whole."""
    program, arguments = traced(name)
    shapes = Shapes.infer(program, [tuple(it.shape) for it in arguments], SAMPLES)
    yield Placement(shapes, {program.inputs[0]: arguments[0].shape.as_list().index(SAMPLES)})


def cases(name):
    has_bodies = any(node.bodies for node in traced(name)[0].nodes)
    return list((placements_with_bodies if has_bodies else placements)(name))


def split_operations(splits):
    for node, split in splits.items():
        yield node.op
        for body in split.bodies:
            yield from split_operations(body.splits)


@pytest.mark.parametrize("name", EXAMPLES)
def test_chunks_along_each_factor_give_the_whole_result(name):
    arguments, found = traced(name)[1], cases(name)
    whole = cache(lambda program: call_flat(function_of(program), arguments))
    assert found and all(placement.splits for placement in found)
    for placement in found:
        partition, where = partition_by(placement), str(placement.splits)
        pairs = zip(
            in_chunks(placement.program, partition, arguments),
            whole(placement.program),
            strict=True,
        )
        for got, wanted in (map(np.asarray, pair) for pair in pairs):
            assert got.shape == wanted.shape, where
            if not all(streams_for(partition).values()):
                assert len(np.unique(got, axis=0)) == len(got), where  # Only its numbers differ.
            elif wanted.dtype.kind in "fc":
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=where)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=where)


def test_the_examples_split_every_operation_that_has_factors():
    checked = {op for name in EXAMPLES for it in cases(name) for op in split_operations(it.splits)}
    with_factors = {op for op, rule in RULES.items() if rule.factors is not OpRule().factors}

    # cuDNN's have no kernel for a CPU. `tests/gpu` runs them.
    # No trace has those that a split adds. `tests/execution/chunking` splits them again.
    with_factors -= variables.RULES.keys()  # `test_variables.py` has these.
    assert with_factors - checked == CUDNN_RNNS | CUDNN_RNN_GRADIENTS | {RANDOM_PART, SQUEEZE_AXES}


def test_each_operation_has_one_rule():
    counts = Counter(op for family in FAMILIES for op in family.RULES)

    assert [op for op, count in counts.items() if count > 1] == []
