"""Running an optimizer's update in stages, with its slots and gradients passing through the device.

This module follows the update's branches and hands each stage its values. `lanes` runs the stages.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import tensorflow as tf

from oomguard._compat.tensorflow.functions import without_constant_folding
from oomguard._execution.collector import collector_paused
from oomguard._execution.offload.lanes import Lanes
from oomguard._execution.offload.slots import is_on_host
from oomguard._execution.rewriting import rewriting
from oomguard._execution.trace import TRACING
from oomguard._graph.update_stages import (
    LARGE,
    Branch,
    StagedUpdate,
    bytes_of,
    cut_update,
    inputs_of,
    origin,
    side_by_side,
)
from oomguard._planning.plan import Rewrite
from oomguard._sizes import MIB
from oomguard._types import ConcreteFunction, Gradient

# Small stages need little memory, and each costs a call.
_STAGES, _LARGEST_STAGE = 48, 128 * MIB


class _Traced(NamedTuple):
    graph: tf.Graph
    steps: list["Lanes | _Choice"]


class _Choice(NamedTuple):
    """A `Branch` with both sides traced. Its first input is the condition."""

    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]
    if_true: _Traced
    if_false: _Traced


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
        with collector_paused(), rewriting(Rewrite.OFFLOAD):
            self._staged = stages_of(update, slots)
        self._device, self._jit_compile, self._lanes = device, jit_compile, lanes
        # A slot's handle changes when it moves, so it is looked up at each call.
        by_handle = {id(slot.handle): slot for slot in slots}
        self._captured = [by_handle.get(id(tensor), tensor) for tensor in update.captured_inputs]
        self._by_placement: dict[tuple[bool, ...], _Traced] = {}
        self.bytes_to_device = self.bytes_to_host = 0

    def __call__(self, gradients: Sequence[Gradient]) -> list[tf.Tensor]:
        """Returns the function's flat results, if it has any; the large ones on the host."""
        flat = [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]
        given = [*flat, *self._captured]
        placement = tuple(is_on_host(value, self._device) for value in given)
        if placement not in self._by_placement:  # All of it now, before anything is written.
            with TRACING, collector_paused(), rewriting(Rewrite.OFFLOAD):
                self._by_placement[placement] = self._trace(self._staged, placement)
        arguments = [value if isinstance(value, tf.Tensor) else value.handle for value in given]
        self.bytes_to_device = self.bytes_to_host = 0
        with tf.device(self._device), without_constant_folding():
            return self._run(self._by_placement[placement], arguments)

    def _trace(self, update: StagedUpdate, placement: Sequence[bool]) -> _Traced:
        """`placement` says which of the graph's inputs are on the host."""
        on_host = {tensor.name for tensor in compress(update.graph.inputs, placement)}
        steps: list[Lanes | _Choice] = []
        for step in side_by_side(update, self._lanes):
            if isinstance(step, Branch):
                inner = [tensor.name in on_host for tensor in inputs_of(step.operation)[1:]]
                sides = self._trace(step.if_true, inner), self._trace(step.if_false, inner)
                steps.append(_Choice(inputs_of(step.operation), step.operation.outputs, *sides))
            else:
                steps.append(Lanes(step, on_host, self._device, self._jit_compile))
            results = (tensor for tensor in steps[-1].outputs if tensor.dtype != tf.resource)
            on_host |= {tensor.name for tensor in results if bytes_of(tensor) >= LARGE}
        return _Traced(update.graph, steps)

    def _run(self, traced: _Traced, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        values = {t.name: value for t, value in zip(traced.graph.inputs, arguments, strict=True)}
        for step in traced.steps:
            if isinstance(step, _Choice):
                condition, *given = (values[tensor.name] for tensor in step.inputs)
                results = self._run(step.if_true if condition else step.if_false, given)
            else:
                results = step(values)
                self.bytes_to_device += step.bytes_to_device
                self.bytes_to_host += step.bytes_to_host
            values.update(zip((tensor.name for tensor in step.outputs), results, strict=True))
        return [values[origin(tensor).name] for tensor in traced.graph.outputs]
