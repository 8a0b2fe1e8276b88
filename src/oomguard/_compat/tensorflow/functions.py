"""Tracing, inspecting and calling concrete functions."""

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils, func_graph

from oomguard._compat.tensorflow.replicas import copies_of
from oomguard._patching import intercepted
from oomguard._types import ConcreteFunction, Function, Variable

# Smaller tensors are not worth the parallelism that ordering them would cost.
_LARGE_ELEMENTS = 2**14
_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


def with_autograph(function: Function) -> Function:
    """Returns `function` with its Python control flow converted, as `tf.function` would do."""
    autograph = tf.__internal__.autograph
    context = autograph.control_status_ctx()
    return autograph.tf_convert(function, type(context)(type(context.status).ENABLED))


def unwrapped(function: Any) -> tuple[Function, bool]:
    """Returns the Python behind a `tf.function`, and whether that asked for XLA.

    Called as it is, a `tf.function` would keep the trace in which its update is deferred.
    """
    if not hasattr(function, "python_function"):
        return function, False
    return function.python_function, bool(function._jit_compile)


def call_flat(function: ConcreteFunction, tensors: list[tf.Tensor]) -> Any:
    """Calls `function` without checking its arguments, which costs as much as a small step."""
    return function._call_flat(tensors, function.captured_inputs)


def packed_outputs(function: ConcreteFunction, tensors: list[tf.Tensor]) -> Any:
    """Returns what a call of `function` would, given the values of its graph's flat outputs."""
    return function.function_type.pack_output(tensors)


@contextmanager
def without_grappler(*passes: str) -> Iterator[None]:
    """Turns these passes off for the functions that this thread calls in the block."""
    eager = context.context()
    usual = eager.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
    rewrites = config.graph_options.rewrite_options
    for name in passes:
        setattr(rewrites, name, rewrites.OFF)
    eager.function_call_options = context.FunctionCallOptions(usual.executor_type, config)
    try:
        yield
    finally:
        eager.function_call_options = usual


def written_variables(function: ConcreteFunction) -> list[tf.Variable]:
    """Returns the variables that a call may change, through nested functions and loops too."""
    graph = function.graph
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    unwritten = {id(graph.inputs[index]) for index in read_only}
    written = {id(outer) for outer, inner in graph.captures if id(inner) not in unwritten}
    return [it for it in copies_of(graph.variables) if id(it.handle) in written]


def operations_using(
    function: ConcreteFunction, variables: Sequence[Variable]
) -> list[tf.Operation]:
    """Returns the top-level operations that read or write one of `variables`."""
    handles = {id(variable.handle) for variable in variables}
    captures = function.graph.captures
    return [op for outer, inner in captures if id(outer) in handles for op in inner.consumers()]


def resources_used(
    function: ConcreteFunction, operations: Container[tf.Operation] | None = None
) -> tuple[set[int], set[int]]:
    """Returns the ids of the captured handles that `operations` use, and of those they write."""
    used, written = set(), set()
    for outer, inner in function.graph.captures:
        for op in inner.consumers() if inner.dtype == tf.resource else ():
            if operations is None or op in operations:
                used.add(id(outer))
                if inner in auto_control_deps_utils.get_read_write_resource_inputs(op)[1]:
                    written.add(id(outer))
    return used, written


def one_variable_at_a_time() -> AbstractContextManager[None]:
    """Makes each large operation traced in the block wait for the last large variable write.

    Left alone, the executor starts on every variable's update at once, and holds the temporaries
    of them all.
    """
    last_write: dict[tf.Graph, tf.Operation] = {}

    def create(original: Function, graph: tf.Graph, *args: Any, **kwargs: Any) -> Any:
        op = original(graph, *args, **kwargs)
        if op.graph is graph and op.inputs:
            if graph in last_write and any(map(_is_large, op.outputs)):
                op._add_control_input(last_write[graph])
            if op.type in _WRITES and _is_large(op.inputs[1]):
                last_write[graph] = op
        return op

    return intercepted(func_graph.FuncGraph, "_create_op_internal", create)


def _is_large(tensor: tf.Tensor) -> bool:
    return (tensor.shape.num_elements() or 0) >= _LARGE_ELEMENTS
