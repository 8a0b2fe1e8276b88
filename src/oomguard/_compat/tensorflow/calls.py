"""Stepping in where a traced function is called, whoever made it."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import resource_variable_ops, script_ops

from oomguard._compat.tensorflow.operations import held_spec
from oomguard._compat.tensorflow.variables import present_handle
from oomguard._patching import wrapped
from oomguard._types import Function

# The modules that call functions as a part of something larger: a graph's Python, or a guard.
_WITHIN_A_STEP = (script_ops.__name__, "oomguard._execution", "oomguard._runtime")


def around_each_call(handler: Function) -> AbstractContextManager[None]:
    """Sends calls to `handler(original, function, tensor_inputs, captured_inputs)` in the block.

    Every `tf.function`, signature and loaded function comes here, once its trace has been chosen.
    """
    return wrapped(ConcreteFunction, "_call_flat", handler)


def may_guard_here() -> bool:
    """Whether a call would run at once and by itself, with no tape or strategy around it."""
    if not tf.executing_eagerly() or record.could_possibly_record():
        return False
    return not (tf.distribute.has_strategy() or is_within_a_step())


def is_within_a_step() -> bool:
    """Whether the caller runs within a guarded step, a `py_function` or a dataset's generator."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_WITHIN_A_STEP):
        frame = frame.f_back
    return frame is not None


def is_compiled(function: ConcreteFunction) -> bool:
    return bool(getattr(function._attrs.get("_XlaMustCompile"), "b", False))


def is_distributed(variable: tf.Variable) -> bool:
    """Whether it is a strategy's variable, or one replica's copy of it."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return True
    return hasattr(variable.handle, "_distributed_container")


def variables_among(
    function: ConcreteFunction, inputs: Sequence[tf.Tensor], known: Sequence[tf.Variable]
) -> tuple[dict[int, tf.Variable], list[tf.Variable]]:
    """Returns the variables by their places among the flat `inputs`, and those that it may write.

    A graph does not list what it updates by the handle alone, as fused optimizers do. Unless such
    a variable is `known`, it gets an object of its own.
    """
    graph = function.graph
    by_handle = {id(it.handle): it for it in (*known, *graph.variables)}
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    found = {}
    for place, handle in enumerate(map(present_handle, inputs)):
        if id(handle) in by_handle:
            found[place] = by_handle[id(handle)]
        elif handle.dtype == tf.resource and place not in read_only and has_a_value(handle):
            spec = held_spec(graph.inputs[place]) or tf.TensorSpec(None)
            found[place] = resource_variable_ops.BaseResourceVariable(
                trainable=False, shape=spec.shape, dtype=spec.dtype, handle=handle
            )
    return found, [variable for place, variable in found.items() if place not in read_only]


def is_stand_in(variable: tf.Variable) -> bool:
    """Whether `variables_among` has made it. Its user's own object would not follow a move."""
    return type(variable) is resource_variable_ops.BaseResourceVariable


def has_a_value(handle: tf.Tensor) -> bool:
    """Whether the resource is a variable, and has been initialised."""
    return bool(tf.raw_ops.VarIsInitializedOp(resource=handle))


def bytes_in_use(device: str) -> int:
    """Returns what the device's allocator has handed out, faster than `get_memory_info` does."""
    return pywrap_tfe.TFE_GetMemoryInfo(context.context()._context_handle, device)["current"]
