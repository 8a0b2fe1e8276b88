"""Running a schedule: one function call for each stage."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise

import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat, without_constant_folding
from oomguard._compat.tensorflow.host import to_device, to_host_memory
from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation
from oomguard._devices.allocation import take_each
from oomguard._execution.offload.buffers import HOST_BUFFERS
from oomguard._execution.rewriting import rewriting
from oomguard._footprint.program import Node, Tensor
from oomguard._footprint.step_graph import StepGraph
from oomguard._planning.plan import Rewrite
from oomguard._planning.recompute.schedule import Gaps, Schedule, Stage
from oomguard._types import ConcreteFunction, Nest

# What exists between two stages, on the device or on the host.
_Held = dict[Tensor, tf.Tensor]


class StagedFunction:
    """Takes the arguments of `function`, and returns its results, in less memory.

    A failed call may have written some variables. The caller restores them.
    """

    def __init__(self, function: ConcreteFunction, graph: StepGraph, schedule: Schedule) -> None:
        self._function, self._program = function, graph.program
        self.exports, self._gaps = schedule.exports, schedule.gaps
        parameters = dict(zip(graph.program.inputs, function.graph.inputs, strict=True))
        self._stages = [_StageFunction(graph, stage, parameters) for stage in schedule.stages]

    def __call__(self, *arguments: Nest) -> Nest:
        flat = [t for t in tf.nest.flatten(arguments, expand_composites=True) if t is not None]
        given = [*flat, *self._function.captured_inputs]
        held: _Held = dict(zip(self._program.inputs, given, strict=True))
        spacers = _leave(self._gaps)
        try:
            # A regularizer's gradient would fold into a constant as large as its weight.
            folding = without_constant_folding() if self.exports else nullcontext()
            with folding, rewriting(Rewrite.RECOMPUTATION):
                for stage in self._stages:
                    stage.run(held)
            results = iter([held[tensor] for tensor in self._program.outputs])
        finally:
            # A traceback would keep the tensors alive during the next attempt.
            held.clear()
            spacers.clear()
        structure = self._function.structured_outputs
        leaves = tf.nest.flatten(structure, expand_composites=True)
        flat = [None if leaf is None else next(results) for leaf in leaves]
        return tf.nest.pack_sequence_as(structure, flat, expand_composites=True)


class _StageFunction:
    def __init__(self, graph: StepGraph, stage: Stage, parameters: dict[Tensor, tf.Tensor]) -> None:
        def tensors(numbers: Sequence[int]) -> list[Tensor]:
            return [graph.tensors[number] for number in numbers]

        self._outputs, self._dropped = tensors(stage.outputs), tensors(stage.dropped)
        self._fetched, self._offloaded = tensors(stage.fetched), tensors(stage.offloaded)
        planned = [graph.nodes[number] for number in stage.operations]
        nodes, self._inputs = _with_free_nodes(planned, tensors(stage.inputs))
        awaited = {later: [earlier] for earlier, later in pairwise(planned)}

        def compute(*arguments: tf.Tensor) -> list[tf.Tensor]:
            values = dict(zip(self._inputs, arguments, strict=True))
            for tensor, argument in values.items():
                copy_handle_data(_original(tensor, parameters), argument)
            copies: dict[Node, tf.Operation] = {}
            for node in nodes:
                after = [copies[earlier] for earlier in awaited.get(node, ())]
                copies[node] = copy_operation(
                    node.operation, [values[t] for t in node.inputs], after
                )
                values.update(zip(node.outputs, copies[node].outputs, strict=True))
            return [values[tensor] for tensor in self._outputs]

        specs = [tf.TensorSpec(tensor.traced_shape, tensor.dtype) for tensor in self._inputs]
        function = tf.function(compute, autograph=False, jit_compile=stage.compiled)
        self._function: ConcreteFunction = function.get_concrete_function(*specs)

    def run(self, held: _Held) -> None:
        for tensor in self._fetched:
            held[tensor] = to_device(held[tensor])
        results = call_flat(self._function, [held[tensor] for tensor in self._inputs])
        held.update(zip(self._outputs, results or (), strict=True))
        for tensor in self._dropped:
            del held[tensor]
        for tensor in self._offloaded:
            held[tensor] = to_host_memory(held[tensor], HOST_BUFFERS.lend)


def _leave(gaps: Gaps) -> list[tf.Tensor]:
    """Allocates each gap with a spacer behind it, and returns the spacers alone."""
    return take_each([gaps.size, gaps.spacer] * gaps.count)[1::2]


def _original(tensor: Tensor, parameters: dict[Tensor, tf.Tensor]) -> tf.Tensor:
    if tensor.producer is None:
        return parameters[tensor]
    return tensor.producer.operation.outputs[tensor.producer.outputs.index(tensor)]


def _with_free_nodes(planned: list[Node], given: list[Tensor]) -> tuple[list[Node], list[Tensor]]:
    """Adds the constants and reshapes that a schedule leaves out, and the step's own arguments."""
    nodes, inputs, known = [], list(given), set(given)
    pending = planned[::-1]
    while pending:
        missing = next((tensor for tensor in pending[-1].inputs if tensor not in known), None)
        if missing is None:
            nodes.append(pending.pop())
            known.update(nodes[-1].outputs)
        elif missing.producer:
            pending.append(missing.producer)
        else:
            inputs.append(missing)
            known.add(missing)
    return nodes, inputs
