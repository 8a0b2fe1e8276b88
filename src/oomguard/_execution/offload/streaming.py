"""Running an optimizer's update in stages, with its slots and gradients passing through the device.

Each stage is a copy of part of the optimizer's own traced code. It is given temporary variables on
the device in place of the slots that live on the host, so XLA and fused kernels work as usual.
"""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat, without_constant_folding
from oomguard._compat.tensorflow.host import to_device, to_host_memory
from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation
from oomguard._compat.tensorflow.variables import (
    TemporaryVariable,
    restore_value,
    shared_value,
    temporary_variable,
)
from oomguard._execution.offload.buffers import HOST_BUFFERS
from oomguard._execution.offload.slots import is_on_host
from oomguard._execution.rollback import size_of
from oomguard._graph.update_stages import (
    LARGE,
    Branch,
    Stage,
    StagedUpdate,
    bytes_of,
    cut_update,
    inputs_of,
    origin,
    side_by_side,
)
from oomguard._sizes import MIB
from oomguard._types import ConcreteFunction, Gradient

# Small stages need little memory, and each costs a call.
_STAGES, _LARGEST_STAGE = 48, 128 * MIB

_Value: TypeAlias = tf.Tensor | tf.Variable


def stages_of(update: ConcreteFunction, slots: Sequence[tf.Variable]) -> StagedUpdate:
    handles = {id(slot.handle) for slot in slots}
    names = {inner.name for outer, inner in update.graph.captures if id(outer) in handles}
    stage_bytes = min(sum(map(bytes_of, update.graph.inputs)) // _STAGES, _LARGEST_STAGE)
    return cut_update(update.graph, names, stage_bytes)


class StreamedUpdate:
    """Does what the traced `update` does, wherever `slots` are.

    Args:
        lanes: How many stages run at once, as one function.

    Attributes:
        bytes_to_device, bytes_to_host: What its latest call moved.
    """

    def __init__(
        self,
        update: ConcreteFunction,
        slots: Sequence[tf.Variable],
        device: str,
        jit_compile: bool,
        lanes: int = 1,
    ) -> None:
        self._staged, self._device = side_by_side(stages_of(update, slots), lanes), device
        # A slot's handle changes when it moves, so it is looked up at each call.
        by_handle = {id(slot.handle): slot for slot in slots}
        self._captured = [by_handle.get(id(tensor), tensor) for tensor in update.captured_inputs]
        self._functions = {id(it): _trace(it, jit_compile) for it in self._staged.stages()}
        self.bytes_to_device = self.bytes_to_host = 0

    def __call__(self, gradients: Sequence[Gradient]) -> list[tf.Tensor]:
        """Returns the function's flat results, if it has any; the large ones on the host."""
        flat = [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]
        self.bytes_to_device = self.bytes_to_host = 0
        with tf.device(self._device), without_constant_folding():
            return self._run(self._staged, [*flat, *self._captured])

    def _run(self, update: StagedUpdate, arguments: Sequence[_Value]) -> list[_Value]:
        values = {t.name: value for t, value in zip(update.graph.inputs, arguments, strict=True)}
        for step in update.steps:
            if isinstance(step, Branch):
                condition, *given = (values[tensor.name] for tensor in inputs_of(step.operation))
                outputs = step.operation.outputs
                results = self._run(step.if_true if condition else step.if_false, given)
            else:
                outputs = step.outputs
                results = self._run_stage(step, [values[tensor.name] for tensor in step.inputs])
            values.update(zip((tensor.name for tensor in outputs), results, strict=True))
        return [values[origin(tensor).name] for tensor in update.graph.outputs]

    def _run_stage(self, stage: Stage, values: list[_Value]) -> list[_Value]:
        fetched = list(map(self._fetch, values))
        arguments = [it if isinstance(it, tf.Tensor) else it.handle for it in fetched]
        results = call_flat(self._functions[id(stage)], arguments) or []
        for value, copy in zip(values, fetched, strict=True):
            if isinstance(copy, TemporaryVariable):
                restore_value(value, self._send(shared_value(copy)))
        return list(map(self._keep, results))

    def _fetch(self, value: _Value) -> _Value | TemporaryVariable:
        is_slot = isinstance(value, tf.Variable)
        tensor = shared_value(value) if is_slot else value
        if not is_on_host(tensor, self._device):
            return value
        self.bytes_to_device += size_of([tensor])
        return temporary_variable(tensor) if is_slot else to_device(tensor)

    def _send(self, tensor: tf.Tensor) -> tf.Tensor:
        self.bytes_to_host += size_of([tensor])
        return to_host_memory(tensor, HOST_BUFFERS.lend)

    def _keep(self, result: tf.Tensor) -> tf.Tensor:
        """A large result waits for its later stage on the host."""
        return self._send(result) if size_of([result]) >= LARGE else result


def _trace(stage: Stage, jit_compile: bool) -> ConcreteFunction:
    def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = {}
        for original, argument in zip(stage.inputs, arguments, strict=True):
            copy_handle_data(original, argument)
            values[original.name] = argument
        previous: list[tf.Operation] = []
        for place, op in enumerate(stage.operations):
            # In order, or TensorFlow would hold the temporaries of all the variables at once.
            # Between lanes, `tf.function` itself keeps each variable's reads and writes in order.
            previous = [] if place in stage.lane_starts else previous
            inputs = [values[tensor.name] for tensor in inputs_of(op)]
            if not jit_compile and _replaces_a_weight(op, stage):
                with tf.control_dependencies(previous):
                    copy = _assign_in_place(*inputs)
            else:
                copy = copy_operation(op, inputs, previous if inputs else [])
            previous = [copy] if inputs else previous
            values.update(zip((tensor.name for tensor in op.outputs), copy.outputs, strict=True))
        return [values[tensor.name] for tensor in stage.outputs]

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in stage.inputs]
    return tf.function(run, autograph=False, jit_compile=jit_compile).get_concrete_function(*specs)


def _replaces_a_weight(op: tf.Operation, stage: Stage) -> bool:
    if op.type != "AssignVariableOp":
        return False
    handle, value = inputs_of(op)
    return handle.name in stage.weights and value.dtype in (tf.float32, tf.float64)


def _assign_in_place(handle: tf.Tensor, value: tf.Tensor) -> tf.Operation:
    """Assigning, as weight decay does, would move every weight and scatter the free memory.

    The difference of two floats within a factor of two is exact, so weight decay is unchanged.
    """
    change = value - tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
    return tf.raw_ops.AssignAddVariableOp(resource=handle, value=change)
