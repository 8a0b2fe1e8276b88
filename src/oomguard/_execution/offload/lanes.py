"""Stages of an update that run side by side, as one function that also makes their copies.

Each stage is a copy of part of the optimizer's own traced code. It is given temporary variables on
the device in place of the slots that live on the host, so XLA and fused kernels work as usual.
One lane's copies overlap with another's arithmetic, which they could not if Python made them.
"""

from collections.abc import Mapping, Sequence, Set
from contextlib import nullcontext
from typing import NamedTuple

import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat
from oomguard._compat.tensorflow.host import blank_tensor, to_device, to_host_memory, written_into
from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation, held_spec
from oomguard._compat.tensorflow.variables import (
    BareVariable,
    restore_value,
    shared_value,
    temporary_variable,
)
from oomguard._execution.offload.buffers import HOST_BUFFERS
from oomguard._execution.rollback import size_of
from oomguard._graph.update_stages import LARGE, Stage, inputs_of
from oomguard._types import ConcreteFunction


class _Lane(NamedTuple):
    stage: Stage
    function: ConcreteFunction
    on_host: bool


class Lanes:
    """Runs `stages` at once, on `device`.

    Args:
        on_host: The names of the update's tensors, and slots' handles, that lie on the host.

    Attributes:
        outputs: The tensors of the update's graph that a call returns; the large ones on the host.
        bytes_to_device, bytes_to_host: What its latest call moved.
    """

    def __init__(
        self, stages: Sequence[Stage], on_host: Set[str], device: str, jit_compile: bool
    ) -> None:
        self._device = device
        self._lanes = [_lane(stage, on_host, jit_compile) for stage in stages]
        self.outputs = [tensor for stage in stages for tensor in stage.outputs]
        made = {tensor.name for tensor in self.outputs}
        inputs = {t.name: t for stage in stages for t in stage.inputs if t.name not in made}
        needed = {t.name for lane in self._lanes if not lane.on_host for t in lane.stage.inputs}
        fetched = [tensor for name, tensor in inputs.items() if name in needed and name in on_host]
        self._inputs = list(inputs.values())
        self._tensors = [tensor.name for tensor in fetched if tensor.dtype != tf.resource]
        self._slots = {it.name: held_spec(it) for it in fetched if it.dtype == tf.resource}
        self._slot_bytes = size_of(list(self._slots.values()))
        self._function = tf.function(self._with_copies, autograph=False).get_concrete_function(
            _specs(self._inputs), list(self._slots.values())
        )
        self.bytes_to_device = self.bytes_to_host = 0

    def __call__(self, values: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """`values` are by the names of the update's tensors."""
        # A slot gets new memory, because the user may hold a tensor that shares its present one.
        blanks = [
            blank_tensor(tuple(slot.shape), slot.dtype, HOST_BUFFERS.lend)
            for slot in self._slots.values()
        ]
        results = call_flat(self._function, [*(values[it.name] for it in self._inputs), *blanks])
        self.bytes_to_device = self._slot_bytes + size_of([values[it] for it in self._tensors])
        self.bytes_to_host = self._slot_bytes
        return list(map(self._keep, results))

    def _keep(self, result: tf.Tensor) -> tf.Tensor:
        """A large result waits for its later stage on the host."""
        if (size := size_of([result])) < LARGE:
            return result
        self.bytes_to_host += size
        return to_host_memory(result, HOST_BUFFERS.lend)

    def _with_copies(self, inputs: list[tf.Tensor], blanks: list[tf.Tensor]) -> list[tf.Tensor]:
        values = _by_name(self._inputs, inputs)
        slots = {name: BareVariable(values[name], it.dtype) for name, it in self._slots.items()}
        stand_ins = {name: self._stand_in(slot) for name, slot in slots.items()}
        with tf.device(self._device):
            copies = {name: to_device(values[name]) for name in self._tensors}
        copies |= {name: stand_in.handle for name, stand_in in stand_ins.items()}
        for stage, function, on_host in self._lanes:
            given = values if on_host else values | copies
            with tf.device("CPU") if on_host else nullcontext():
                results = call_flat(function, [given[tensor.name] for tensor in stage.inputs])
            values |= _by_name(stage.outputs, results)
        for name, blank in zip(self._slots, blanks, strict=True):
            restore_value(slots[name], written_into(blank, shared_value(stand_ins[name])))
        return [values[tensor.name] for tensor in self.outputs]

    def _stand_in(self, slot: BareVariable) -> BareVariable:
        value = shared_value(slot)
        with tf.device(self._device):
            return temporary_variable(value)


def _lane(stage: Stage, on_host: Set[str], jit_compile: bool) -> _Lane:
    """A summary of gradients that lie on the host is made there, which saves them a crossing."""
    stays = stage.is_summary and all(tensor.name in on_host for tensor in stage.large_inputs)
    return _Lane(stage, _trace(stage, jit_compile and not stays), stays)


def _trace(stage: Stage, jit_compile: bool) -> ConcreteFunction:
    def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = _by_name(stage.inputs, arguments)
        # In order, or TensorFlow would hold the temporaries of all the variables at once.
        previous: list[tf.Operation] = []
        for op in stage.operations:
            inputs = [values[tensor.name] for tensor in inputs_of(op)]
            if not jit_compile and _replaces_a_weight(op, stage):
                with tf.control_dependencies(previous):
                    copy = _assign_in_place(*inputs)
            else:
                copy = copy_operation(op, inputs, previous if inputs else [])
            previous = [copy] if inputs else previous
            values.update(zip((tensor.name for tensor in op.outputs), copy.outputs, strict=True))
        return [values[tensor.name] for tensor in stage.outputs]

    function = tf.function(run, autograph=False, jit_compile=jit_compile)
    return function.get_concrete_function(*_specs(stage.inputs))


def _specs(tensors: Sequence[tf.Tensor]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def _by_name(originals: Sequence[tf.Tensor], copies: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    for original, copy in zip(originals, copies, strict=True):
        copy_handle_data(original, copy)
    return {original.name: copy for original, copy in zip(originals, copies, strict=True)}


def _replaces_a_weight(op: tf.Operation, stage: Stage) -> bool:
    if op.type != "AssignVariableOp":
        return False
    handle, value = inputs_of(op)
    return handle.name in stage.weights and value.dtype in (tf.float32, tf.float64)


def _assign_in_place(handle: tf.Tensor, value: tf.Tensor) -> tf.Operation:
    """Overwrites a weight. Assigning would give it new memory, and scatter the free blocks."""
    everything = {"begin": [0], "end": [0], "strides": [1], "ellipsis_mask": 1}
    written = tf.raw_ops.ResourceStridedSliceAssign(ref=handle, value=value, **everything)
    with tf.control_dependencies([written]):  # Otherwise each later read would copy the weight.
        return tf.raw_ops.DisableCopyOnRead(resource=handle)
