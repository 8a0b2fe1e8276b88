"""Running an optimizer's update in stages, with its slots and gradients passing through the device.

This module follows the update's branches and hands each stage its values. `lanes` runs the stages.
"""

from collections.abc import Sequence

import tensorflow as tf

from oomguard._compat.tensorflow.functions import without_constant_folding
from oomguard._execution.offload.lanes import Lanes, Value
from oomguard._execution.offload.slots import is_on_host
from oomguard._graph.update_stages import (
    Branch,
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
        self._staged, self._device = stages_of(update, slots), device
        # A slot's handle changes when it moves, so it is looked up at each call.
        by_handle = {id(slot.handle): slot for slot in slots}
        self._captured = [by_handle.get(id(tensor), tensor) for tensor in update.captured_inputs]
        self._steps = {
            part.graph: [
                step if isinstance(step, Branch) else Lanes(step, device, jit_compile)
                for step in side_by_side(part, lanes)
            ]
            for part in self._staged.with_branches()
        }
        self.bytes_to_device = self.bytes_to_host = 0

    def __call__(self, gradients: Sequence[Gradient]) -> list[tf.Tensor]:
        """Returns the function's flat results, if it has any; the large ones on the host."""
        flat = [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]
        self.bytes_to_device = self.bytes_to_host = 0
        with tf.device(self._device), without_constant_folding():
            return self._run(self._staged.graph, [*flat, *map(self._located, self._captured)])

    def _located(self, captured: Value) -> Value:
        """A slot on the device is passed by its handle, as a weight is."""
        is_here = isinstance(captured, tf.Variable) and not is_on_host(captured, self._device)
        return captured.handle if is_here else captured

    def _run(self, graph: tf.Graph, arguments: Sequence[Value]) -> list[Value]:
        values = {t.name: value for t, value in zip(graph.inputs, arguments, strict=True)}
        for step in self._steps[graph]:
            if isinstance(step, Branch):
                condition, *given = (values[tensor.name] for tensor in inputs_of(step.operation))
                outputs = step.operation.outputs
                results = self._run((step.if_true if condition else step.if_false).graph, given)
            else:
                outputs, results = step.outputs, step(values)
                self.bytes_to_device += step.bytes_to_device
                self.bytes_to_host += step.bytes_to_host
            values.update(zip((tensor.name for tensor in outputs), results, strict=True))
        return [values[origin(tensor).name] for tensor in graph.outputs]
