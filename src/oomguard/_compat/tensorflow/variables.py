"""Working with variables below Keras and below any distribution strategy."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.lift_to_graph import UnliftableError, lift_to_graph
from tensorflow.python.ops.resource_variable_ops import (
    ResourceVariable,
    default_variable_creator_v2,
)

from oomguard._compat.tensorflow.host import HOST
from oomguard._patching import all_of, intercepted
from oomguard._types import Function

_WRITES = [name for name in dir(ResourceVariable) if name.startswith(("assign", "scatter_"))]
# Creators run from the highest priority down. A strategy's has 100, and `tf.function`'s 50.
_AFTER_STRATEGIES = 75


class BareVariable(NamedTuple):
    """A variable's storage alone, as a traced function sees it."""

    handle: tf.Tensor
    dtype: tf.DType


def before_each_write(notify: Callable[[tf.Variable], None]) -> AbstractContextManager[None]:
    """Calls `notify(variable)` ahead of each `assign` or `scatter` that this thread makes."""

    def write(original: Function, variable: tf.Variable, *args: Any, **kw: Any) -> Any:
        notify(variable)
        return original(variable, *args, **kw)

    return all_of(intercepted(ResourceVariable, name, write) for name in _WRITES)


def keep_on_cpu(variable: tf.Variable, after_write: Callable[[tf.Variable], None] | None) -> None:
    """Runs its eager writes and its `numpy()` on the CPU, and calls `after_write` after a write.

    TensorFlow would send the value through the GPU. With None, the variable is as usual again.
    """
    alive = weakref.ref(variable)  # A cycle would delay the freeing of its memory.

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        method = partial(getattr(type(alive()), name), alive(), *args, **kwargs)
        if not tf.executing_eagerly():
            return method()
        with tf.device(HOST):
            result = method()
        if after_write and name in _WRITES:
            after_write(alive())
        return result

    for name in (*_WRITES, "numpy"):
        vars(variable).pop(name, None)
        if after_write:
            vars(variable)[name] = partial(call, name)


class InitialisedByStepError(Exception):
    """The step creates a variable from its batch or its weights, so only running it can do that."""


class _NeedsTheStep(BaseException):
    """Ends a trace ahead of such a variable. AutoGraph and Keras would rewrite an `Exception`."""


@contextmanager
def variables_created_eagerly() -> Iterator[None]:
    """Gives each variable that a trace creates its value at once.

    `tf.function` would wait until the trace ends, leave it without one if the trace failed, and
    trace a second time.
    """

    def create(_next_creator: Function, **arguments: Any) -> Any:
        is_traced = not tf.executing_eagerly()
        try:
            with tf.init_scope():
                if tf.is_symbolic_tensor(value := arguments["initial_value"]):
                    arguments["initial_value"] = _lifted(value)
                return default_variable_creator_v2(None, **arguments)
        except (UnliftableError, TypeError):  # The latter is for a function that uses the trace.
            if not is_traced:
                raise
            raise _NeedsTheStep from None

    try:
        with each_copy_created_by(create):
            yield
    except _NeedsTheStep:
        raise InitialisedByStepError("the step creates a variable from its tensors") from None


def _lifted(value: tf.Tensor) -> tf.Tensor:
    """Computes a tensor of an unfinished trace, if it follows from none of that trace's inputs."""

    def copy() -> tf.Tensor:
        return lift_to_graph([value], tf.compat.v1.get_default_graph())[value]

    return tf.function(copy, autograph=False)()


def each_copy_created_by(create: Function) -> AbstractContextManager[None]:
    """As `tf.variable_creator_scope`, but under a strategy it is asked for each replica's copy."""
    return tf.compat.v1.get_default_graph()._variable_creator_scope(create, _AFTER_STRATEGIES)


def present_placement() -> str:
    """Returns the device on which TensorFlow would create a variable now."""
    return temporary_variable(tf.zeros([])).handle.device


def shared_value(variable: tf.Variable | BareVariable) -> tf.Tensor:
    """Returns the variable's buffer itself, which TensorFlow then copies before any write.

    After a gather, TensorFlow copies a variable on every read. `DisableCopyOnRead` stops that.
    """
    disabled = tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    with nullcontext() if disabled is None else tf.control_dependencies([disabled]):
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def restore_value(variable: tf.Variable | BareVariable, value: tf.Tensor) -> tf.Operation | None:
    """Points the variable at `value`'s buffer, allocating nothing."""
    return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def write_rows(variable: BareVariable, rows: tf.Tensor, axis: int, start: tf.Tensor) -> None:
    """Traces a write of `rows` along `axis` from `start`, within the variable's own memory."""
    handle, stop = variable.handle, start + tf.shape(rows)[axis]
    if axis == 0:  # This copies whole rows, and is several times faster.
        indices = tf.range(start, stop)
        written = tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=indices, updates=rows)
    else:
        whole = dict.fromkeys(["begin_mask", "end_mask"], 2**axis - 1)
        begin, end, ones = [0] * axis + [start], [0] * axis + [stop], [1] * (axis + 1)
        written = tf.raw_ops.ResourceStridedSliceAssign(
            ref=handle, begin=begin, end=end, strides=ones, value=rows, **whole
        )
    with tf.control_dependencies([written]):
        tf.raw_ops.DisableCopyOnRead(resource=handle)


def local_variable(value: tf.Tensor) -> tf.Variable:
    """Returns a variable of any shape on the current device, which no strategy mirrors."""
    return ResourceVariable(value, shape=tf.TensorShape(None), trainable=False)


def temporary_variable(value: tf.Tensor, *, any_shape: bool = False) -> BareVariable:
    """Puts `value` on the current device, until nothing refers to the result's handle."""
    name, shape = context.anonymous_name(), tf.TensorShape(None) if any_shape else value.shape
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=shape, shared_name=name)
    restore_value(variable := BareVariable(handle, value.dtype), value)
    return variable


def move_variable(variable: tf.Variable, device: str) -> None:
    """Gives `variable` storage on another device. It remains the same object, in checkpoints too.

    Functions that were traced before still refer to the old storage. That is emptied, which frees
    it, and makes them fail instead of training on stale values.
    """
    with tf.device(device):
        moved = ResourceVariable(shared_value(variable), trainable=False)
    restore_value(variable, tf.zeros([0], variable.dtype))
    # A replica's copy knows its distributed variable through this.
    if container := getattr(variable.handle, "_distributed_container", None):
        moved.handle._distributed_container = container
    variable.handle.oomguard_successor = moved.handle
    variable._handle = moved.handle


def present_handle(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the handle that `move_variable` has put in place of `tensor`, or else `tensor`."""
    while hasattr(tensor, "oomguard_successor"):
        tensor = tensor.oomguard_successor
    return tensor
