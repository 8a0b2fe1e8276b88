"""Tracing a program into TensorFlow's present graph. Nothing else copies operations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat
from oomguard._compat.tensorflow.host import to_device, written_into
from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation
from oomguard._compat.tensorflow.variables import (
    BareVariable,
    restore_value,
    shared_value,
    temporary_variable,
)
from oomguard._ir.program import MOVE, MOVE_BACK, STAGE, Node, Program, Space, Value
from oomguard._types import ConcreteFunction


class Emitted(NamedTuple):
    """A node's results, and the operations that have finished when it has."""

    results: Sequence[tf.Tensor]
    finished: Sequence[tf.Operation] = ()


Lowering = Callable[[Node, list[tf.Tensor], Sequence[tf.Operation]], Emitted]
"""Traces a node, given its operands and the operations that it waits for."""


def emit_node(
    node: Node,
    inputs: list[tf.Tensor],
    after: Sequence[tf.Operation] = (),
    attributes: Mapping[str, tf.compat.v1.AttrValue] | None = None,
) -> Emitted:
    """Copies one of TensorFlow's operations.

    Args:
        attributes: Those to change. With them, its lists are taken to hold other shapes.
    """
    if node.operation is None:
        return Emitted((), after)
    if node.attributes.get("in_place"):
        return _overwrite(*inputs, after=after)
    copy = copy_operation(node.operation, inputs, after, attributes)
    for value, result in zip(node.outputs, copy.outputs, strict=True):
        if value.is_resource or (value.is_container and attributes is None):
            copy_handle_data(value.source, result)
    return Emitted(copy.outputs, [copy])


def emit(
    program: Program,
    arguments: Sequence[tf.Tensor],
    lower: Lowering = emit_node,
    waits: Mapping[Node, Sequence[Node]] | None = None,
) -> list[tf.Tensor]:
    """Traces `program`, and returns its results.

    Args:
        waits: What each node waits for, besides its `after`. They come in the order of tracing.
    """
    values = dict(zip(program.inputs, arguments, strict=True))
    finished: dict[Node, Sequence[tf.Operation]] = {}
    for node in program.nodes if waits is None else program.traced:
        earlier = (*node.after, *(waits or {}).get(node, ()))
        after = [operation for other in earlier for operation in finished[other]]
        results, finished[node] = lower(node, [values[value] for value in node.inputs], after)
        values.update(zip(node.outputs, results, strict=True))
    return [values[value] for value in program.outputs]


def function_of(program: Program, device: str | None = None) -> ConcreteFunction:
    """Traces the body of a stage. After its inputs, it takes the `blanks_for` its variables."""

    def compute(*arguments: tf.Tensor) -> list[tf.Tensor]:
        given, blanks = arguments[: len(program.inputs)], iter(arguments[len(program.inputs) :])
        for value, argument in zip(program.inputs, given, strict=True):
            if value.is_resource or value.is_container:
                copy_handle_data(value.source, argument)
        return emit(program, given, lambda *node: _lower(*node, device=device, blanks=blanks))

    specs = [
        tf.TensorSpec(it.traced_shape, it.dtype) for it in (*program.inputs, *blanks_for(program))
    ]
    function = tf.function(compute, autograph=False, jit_compile=program.compiled)
    return function.get_concrete_function(*specs)


def blanks_for(program: Program) -> list[Value]:
    """Returns the types of the host memory into which `program` writes variables back."""
    return [_held(node.inputs[0]) for node in program.nodes if node.op == MOVE_BACK]


def _lower(
    node: Node,
    inputs: list[tf.Tensor],
    after: Sequence[tf.Operation],
    *,
    device: str | None,
    blanks: Iterator[tf.Tensor],
) -> Emitted:
    if node.op == STAGE:
        function = function_of(node.bodies[0])
        with tf.device("CPU") if node.attributes.get("space") is Space.HOST else nullcontext():
            return Emitted(call_flat(function, inputs) or ())
    if node.op == MOVE_BACK:
        copy, variable = (BareVariable(it, _held(node.inputs[0]).dtype) for it in inputs)
        return Emitted(
            (), [restore_value(variable, written_into(next(blanks), shared_value(copy)))]
        )
    if node.op != MOVE:
        return emit_node(node, inputs, after)
    if not node.inputs[0].is_resource:
        with tf.device(device):
            return Emitted([to_device(inputs[0])])
    value = shared_value(BareVariable(inputs[0], _held(node.inputs[0]).dtype))
    with tf.device(device):
        return Emitted([temporary_variable(value).handle])


def _held(handle: Value) -> Value:
    assert handle.held, "Only a variable is moved by its handle."
    return handle.held


def _overwrite(handle: tf.Tensor, value: tf.Tensor, *, after: Sequence[tf.Operation]) -> Emitted:
    everything = {"begin": [0], "end": [0], "strides": [1], "ellipsis_mask": 1}
    with tf.control_dependencies(after):
        written = tf.raw_ops.ResourceStridedSliceAssign(ref=handle, value=value, **everything)
    with tf.control_dependencies([written]):  # Otherwise each later read would copy the variable.
        return Emitted((), [tf.raw_ops.DisableCopyOnRead(resource=handle)])
