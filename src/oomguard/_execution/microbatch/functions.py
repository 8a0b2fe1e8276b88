"""The functions that run the stages and passes of a partition. Each is traced on first use."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat
from oomguard._coupling.layout import Share
from oomguard._coupling.operations import DRAWS
from oomguard._coupling.phases import Phase
from oomguard._coupling.placement import Need
from oomguard._execution.microbatch.rewrite import Rewriter, spec_of
from oomguard._execution.microbatch.running_sum import HostSum, RunningSum
from oomguard._execution.offload.streaming import StreamedUpdate
from oomguard._execution.trace import TracedStep
from oomguard._ir.program import Program, Value
from oomguard._types import ConcreteFunction, Function, Nest, Shape

_Pair = tuple[int, int]
# For each phase. A pass that needs fixed sizes has a trace for each, and a batch has two sizes.
_MOST_TRACES = 6


class MicroBatch(NamedTuple):
    """What a pass is given for one micro-batch.

    Attributes:
        shares: Its share of the samples, and then of the rows that each mask selects.
    """

    arguments: list[tf.Tensor]
    seed: int
    shares: Sequence[Share]

    def numbers(self) -> tf.Tensor:
        with tf.device("CPU"):
            return tf.constant(np.array([[self.seed] * 3, *self.shares], np.int64))


class PhaseFunctions:
    """Serves every shape of batch that has these `phases`.

    A pass adds its sums into variables as they appear, and the next stage takes them from there.

    Attributes:
        arguments: For each phase, what its function is called with.
        masks: For each phase, the masks that select the rows on which it works.
        unused_after: For each phase, the tensors that no later one needs.
        substitutes: What runs in place of `compute_pass` for now, by the index of the pass.
    """

    def __init__(self, trace: TracedStep, program: Program, phases: list[Phase]) -> None:
        self._trace, self.phases = trace, phases
        self.substitutes: dict[int, Function] = {}
        self._functions: dict[Hashable, ConcreteFunction] = {}
        outer = trace.function.captured_inputs
        captured = zip(program.inputs[::-1], outer[::-1], strict=False)
        self._captured = {Need(tensor): value for tensor, value in captured}
        self._sums = [
            {need: self._sum(need.tensor, shape) for need, shape in phase.sums.items()}
            for phase in phases
        ]
        self._host_sums = [{it: HostSum(it.tensor.dtype) for it in phase.sums} for phase in phases]
        self._streamed: dict[int, StreamedUpdate] = {}
        self.arguments = [
            [it for it in phase.arguments if it not in self._captured and it not in taken]
            for phase, taken in zip(phases, map(self._taken, range(len(phases))), strict=True)
        ]
        self.masks = [_masks(phase) for phase in phases]
        # XLA needs constant shapes, and the body of a loop or a branch cannot be handed the sizes.
        self._needs_fixed_sizes = [
            self._uses_xla(index) or any(node.bodies for node in phase.nodes)
            for index, phase in enumerate(phases)
        ]
        kept = {*program.outputs, *(mask for masks in self.masks for mask in masks)}
        self._last_use = {
            need.tensor: index
            for index, phase in enumerate(phases)
            for need in phase.results + phase.arguments
            if need.tensor not in kept
        }
        self.unused_after: list[list[Value]] = [[] for _ in phases]
        for tensor, index in self._last_use.items():
            self.unused_after[index].append(tensor)

    def run_stage(self, index: int, values: Mapping[Value, tf.Tensor]) -> dict[Value, tf.Tensor]:
        phase, needs, taken = self.phases[index], self.arguments[index], self._taken(index)
        step = self._trace.step
        if not (phase.nodes or taken):
            return {}
        passed_on = [it for it in taken if self._last_use.get(it.tensor) != index]

        def compute(*arguments: tf.Tensor) -> list[tf.Tensor]:
            return self._copy(index, Rewriter(step), zip([*needs, *taken], arguments, strict=True))

        def stage(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
            sums = {need: tf.cast(total.take(), need.tensor.dtype) for need, total in taken.items()}
            run: Function = compute
            if self._uses_xla(index):
                run = tf.function(compute, autograph=False, jit_compile=True)
            return [*run(*arguments, *sums.values()), *map(sums.get, passed_on)]

        def of_sums(*arguments: tf.Tensor) -> list[tf.Tensor]:
            sums = dict(zip(taken, arguments[len(needs) :], strict=True))
            return [*compute(*arguments), *map(sums.get, passed_on)]

        arguments = [values[it.tensor] for it in needs]
        if self._sums_on_host(index - 1):
            results = self._stream(index, of_sums, arguments)
        else:
            results = self._call(index, stage, needs, arguments)
        return {
            it.tensor: made for it, made in zip(phase.results + passed_on, results, strict=True)
        }

    def begin_sums(self, index: int) -> None:
        def begin(_: object) -> list[tf.Tensor]:
            for total in self._sums[index].values():
                total.begin()
            return []

        if self._sums[index] and not self._sums_on_host(index):
            self._call(("begin", index), begin, [], [])

    def release_sums(self) -> None:
        for index, sums in enumerate(self._sums):
            for need, total in sums.items():
                total.release()
                self._host_sums[index][need].release()

    def run_pass(self, index: int, micro_batch: MicroBatch) -> dict[Need, tf.Tensor]:
        """Runs a pass on one micro-batch, and returns the results that no sum takes."""
        phase, given = self.phases[index], [*micro_batch.arguments, micro_batch.numbers()]
        samples = micro_batch.shares[0][1:] if self._needs_fixed_sizes[index] else None
        sums = self._host_sums[index] if self._sums_on_host(index) else self._sums[index]

        def add(results: list[tf.Tensor]) -> list[tf.Tensor]:
            made = dict(zip(phase.results, results, strict=True))
            for need, total in sums.items():
                total.add(made.pop(need))
            return list(made.values())

        def compute_and_add(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
            compute: Function = partial(self.compute_pass, index, samples)
            if self._uses_xla(index):
                compute = tf.function(compute, autograph=False, jit_compile=True)
            return add(compute(arguments))

        if index in self.substitutes:
            results = add(self.substitutes[index](*given))
        else:
            results = self._call((index, samples), compute_and_add, self.arguments[index], given)
        return dict(zip((it for it in phase.results if it not in sums), results, strict=True))

    def compute_pass(
        self, index: int, samples: _Pair | None, arguments: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Traces a pass for one micro-batch, and returns all its results.

        Args:
            samples: How many the micro-batch has, and the batch. With None, the trace serves any.
            arguments: Those of the pass, and then `MicroBatch.numbers`.
        """
        with tf.device("CPU"):
            (seed, *_), *numbers = map(tf.unstack, tf.unstack(arguments[-1]))
        shares = dict(zip([None, *self.masks[index]], map(Share._make, numbers), strict=True))
        if samples:
            shares[None] = Share(shares[None].start, *samples)
        rewriter = Rewriter(self._trace.step, shares, seed)
        return self._copy(index, rewriter, zip(self.arguments[index], arguments[:-1], strict=True))

    def _copy(
        self, index: int, rewriter: Rewriter, given: Iterable[tuple[Need, tf.Tensor]]
    ) -> list[tf.Tensor]:
        phase, capture = self.phases[index], tf.compat.v1.get_default_graph().capture
        known = {it: capture(self._captured[it]) for it in phase.arguments if it in self._captured}
        return rewriter.run(phase.nodes, known | dict(given), phase.results)

    def _uses_xla(self, index: int) -> bool:
        """Whether the step uses XLA, and the phase gains by it.

        XLA would compile a pass again for each number of selected rows, and keep all of a stage's
        gradients twice. A stage needs it only to draw the numbers that the plain step would.
        """
        phase = self.phases[index]
        needs_it = any(node.op in DRAWS or node.op.startswith("Xla") for node in phase.nodes)
        gains = needs_it or (phase.is_pass and not self.masks[index])
        return self._trace.step.jit_compile and gains

    def _call(
        self, key: Hashable, function: Function, needs: list[Need], given: list[tf.Tensor]
    ) -> Nest:
        """Calls the trace of `function` that `key` names. `given` starts with those of `needs`."""
        if (traced := self._functions.pop(key, None)) is None:
            others = map(tf.TensorSpec.from_tensor, given[len(needs) :])
            traced = self._trace.compile(function, [*(spec_of(*it) for it in needs), *others])
        self._functions[key] = traced
        if len(self._functions) > _MOST_TRACES * len(self.phases):
            del self._functions[next(iter(self._functions))]  # The least recently used.
        return call_flat(traced, given)

    def _sums_on_host(self, index: int) -> bool:
        """Whether the pass at `index` runs by a schedule that offloads its gradients."""
        return getattr(self.substitutes.get(index), "exports", False)

    def _stream(
        self, index: int, stage: Function, arguments: list[tf.Tensor]
    ) -> Sequence[tf.Tensor]:
        """Runs a stage whose sums are on the host, bringing a few at a time to the device."""
        sums = [total.take() for total in self._host_sums[index - 1].values()]
        if index not in self._streamed:
            needs, step = self.arguments[index], self._trace.step
            specs = [*(spec_of(*need) for need in needs), *map(tf.TensorSpec.from_tensor, sums)]
            function = self._trace.compile(stage, *specs)
            self._streamed[index] = StreamedUpdate(function, [], step.device, self._uses_xla(index))
        return self._streamed[index]([*arguments, *sums])

    def _taken(self, index: int) -> dict[Need, RunningSum]:
        """The sums that the stage at `index` takes over from the pass before it."""
        sums = self._sums[index - 1] if index else {}
        return {Need(need.tensor): total for need, total in sums.items()}

    def _sum(self, tensor: Value, shape: Shape) -> RunningSum:
        dtype = tf.float32 if tensor.dtype.size < 4 else tensor.dtype
        return RunningSum(shape, dtype, self._trace.step.device)


def _masks(phase: Phase) -> list[Value]:
    selections = (split.selection for split in phase.nodes.values() if split)
    return list(dict.fromkeys(filter(None, selections)))
