"""Looking inside traced graphs, and tracing without leaving anything behind."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry, ops, random_seed
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import resource_variable_ops, stateful_random_ops

from oomguard._patching import all_of, intercepted
from oomguard._types import Function

_HOLLOW = "_oomguard_hollow"


def called_graph(operation: tf.Operation, name: str) -> tf.Graph:
    """Returns the graph of the function `name` that `operation` calls."""
    graph = operation.graph
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    if hasattr(function, "graph"):
        return function.graph
    with graph.as_default():  # A TF1 `Defun`, as in the CTC loss, keeps only its definition.
        return function_def_to_graph(function.definition)


def operation_types(graph: tf.Graph) -> set[str]:
    """Returns the types of the operations in `graph`, and in the functions that it calls."""
    bodies = (function.cached_definition.node_def for function in graph._functions.values())
    inner = {node.op for nodes in bodies for node in nodes}
    types = inner.union(operation.type for operation in graph.get_operations())
    # A call of a `Defun` has the function's name for its type.
    return types - set(graph._functions)


@cache
def definition_of(operation_type: str) -> Any:
    """Returns the `OpDef` of a kind of operation, or None for the name of a function."""
    return op_def_registry.get(operation_type)


def scratch_graph() -> tf.Graph:
    """Returns a graph that is never run, and that may refer to eager tensors and variables."""
    return tf.__internal__.FuncGraph("oomguard_scratch")


def hollow_variable(shape: tf.TensorShape, dtype: tf.DType, **options: Any) -> tf.Variable:
    """Returns a variable that can be traced like any other, but has no storage."""
    with tf.init_scope():
        variable = resource_variable_ops.UninitializedVariable(shape=shape, dtype=dtype, **options)
    vars(variable)[_HOLLOW] = True
    return variable


def is_hollow(value: object) -> bool:
    return hasattr(value, _HOLLOW)


def restores_left_pending() -> AbstractContextManager[None]:
    """Hides from this thread's new variables the values that a checkpoint has waiting for them.

    A checkpoint gives each value once, and a hollow variable must leave it for the real one.
    """
    hooks = "_handle_deferred_dependencies", "_preload_simple_restoration"
    owner = tf.__internal__.tracking.Trackable
    return all_of(intercepted(owner, name, lambda *_, **__: None) for name in hooks)


def traces_discarded() -> AbstractContextManager[None]:
    """Has every `tf.function` trace a copy of itself, so that none caches a hollow variable."""
    function_type = type(tf.function(lambda: None))
    copies: dict[Any, Any] = {}

    def call_copy(call: Function, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function not in copies:
            # A function restored from a SavedModel has no Python to trace again.
            restored = type(function) is not function_type
            copies[function] = function if restored else function._clone(function.python_function)
        return call(copies[function], *args, **kwargs)

    return intercepted(function_type, "__call__", call_copy)


@contextmanager
def graph_resets_ignored() -> Iterator[None]:
    """Builders often call Keras' `clear_session`, which refuses to run inside a graph."""
    stack = ops._default_graph_stack
    with (
        intercepted(stack, "is_cleared", lambda _: True),
        intercepted(stack, "reset", lambda _: None),
    ):
        yield


def seeds_shifted(number: int) -> AbstractContextManager[None]:
    """Gives the block's seeded random operations other sequences, for each `number`."""

    def shifted(get_seed: Function, own: Any) -> tuple[Any, Any]:
        first, second = get_seed(own)
        return (first, second) if first is None else (first + (number << 31), second)

    return intercepted(random_seed, "get_seed", shifted)


def random_state() -> list[tuple[object, str]]:
    """Returns the attributes that decide which seeds TensorFlow hands out next."""
    eager = context.context()
    return [(eager, "_seed"), (eager, "_rng"), (stateful_random_ops, "global_generator")]
