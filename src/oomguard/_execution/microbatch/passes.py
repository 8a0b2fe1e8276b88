"""Running a batch as the stages and passes of its `Partition`, which gives the batch's result."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise, repeat

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.functions import packed_outputs
from oomguard._coupling.layout import Rows, Share
from oomguard._coupling.operations import STATEFUL_DRAWS
from oomguard._coupling.partition import Partition, partition
from oomguard._coupling.phases import Phase
from oomguard._coupling.placement import Need
from oomguard._execution.batch import Batch
from oomguard._execution.microbatch.functions import MicroBatch, PhaseFunctions
from oomguard._execution.microbatch.parts import COMBINE, cut, join
from oomguard._execution.microbatch.sized_pass import SizedPass
from oomguard._execution.rollback import Snapshot
from oomguard._execution.trace import StepResult, TracedStep
from oomguard._ir.program import Node, Program, Value
from oomguard._planning.sizes import even_bounds
from oomguard._types import Array

_MOST_SHAPES = 1024


class _WrongGuessError(Exception):
    """This batch breaks what was assumed of a node. The argument is that node."""


@dataclass
class _Prepared:
    """What batches of one shape share. `sizes` has the partition's, as they become tensors."""

    partition: Partition
    functions: PhaseFunctions
    sizes: dict[Value, tf.Tensor] = field(default_factory=dict)
    sized: dict[int, SizedPass] = field(default_factory=dict)


class Passes:
    """Runs a traced step on micro-batches, for any batch that the trace serves.

    Attributes:
        failed_in_stage: Whether the last run failed where smaller micro-batches would not help.
    """

    def __init__(self, trace: TracedStep) -> None:
        self.trace = trace
        self.failed_in_stage = False
        self._prepared: dict[Hashable, _Prepared] = {}
        self._functions: list[PhaseFunctions] = []
        self._distrusted: set[Node] = set()

    def partition(self, batch: Batch) -> Partition:
        return self._prepare(batch).partition

    def sized(self, batch: Batch, size: int) -> SizedPass:
        """Returns the longest pass, for micro-batches of exactly `size`."""
        prepared = self._prepare(batch)
        if size not in prepared.sized:
            samples = size, batch.size
            prepared.sized[size] = SizedPass(
                self.trace, prepared.partition, prepared.functions, samples
            )
        return prepared.sized[size]

    def __call__(self, batch: Batch, count: int) -> StepResult:
        """Runs the step once, in `count` micro-batches. On an error, it changes nothing."""
        distrusted_before = set(self._distrusted)
        while True:
            unchecked = set(self.partition(batch).guessed)
            try:
                with Snapshot(self.trace.written).restored_on_error():
                    return self._run(batch, count, unchecked)
            except _WrongGuessError as wrong:
                self._distrust(self._distrusted | {wrong.args[0]})
            except tf.errors.InvalidArgumentError:
                # A size may rest on a wrong guess. Any other error comes again without one.
                self._distrust(self._distrusted | unchecked if unchecked else distrusted_before)
                if not unchecked:
                    raise

    def _distrust(self, nodes: set[Node]) -> None:
        if nodes != self._distrusted:
            self._distrusted = nodes
            self._prepared.clear()

    @property
    def _program(self) -> Program:
        return self.trace.program

    @cached_property
    def _on_host(self) -> set[Value]:
        return set(self._program.outputs if self.trace.step.phase == "predict" else ())

    @cached_property
    def _seeds(self) -> np.random.Generator:
        """Follows the seeds of the step's random operations, which are 0 unless one was set."""
        draws = [node for node in self._program.nodes if node.op in STATEFUL_DRAWS]
        seeds = [abs(node.attributes[name]) for node in draws for name in ("seed", "seed2")]
        return np.random.default_rng(seeds if any(seeds) else None)

    def _prepare(self, batch: Batch) -> _Prepared:
        if batch.shapes not in self._prepared:
            if len(self._prepared) == _MOST_SHAPES:
                self._prepared.clear()
            shapes = [tuple(component.shape) for component in batch.components]
            found = partition(
                self._program,
                shapes,
                batch.size,
                distrusted=self._distrusted,
                on_host=self._on_host,
            )
            functions = next((it for it in self._functions if it.phases == found.phases), None)
            if functions is None:
                functions = PhaseFunctions(self.trace, self._program, found.phases)
                self._functions.append(functions)
            found = replace(found, phases=functions.phases)  # One copy serves all shapes.
            self._prepared[batch.shapes] = _Prepared(found, functions)
        return self._prepared[batch.shapes]

    def _run(self, batch: Batch, count: int, unchecked: set[Node]) -> StepResult:
        """Takes each guess out of `unchecked` once it has proved right."""
        prepared, function = self._prepare(batch), self.trace.function
        functions, values = prepared.functions, _Values(prepared, batch.size)
        given = [*batch.components, *function.captured_inputs]
        values.update(zip(self._program.inputs, given, strict=True))
        bounds, seed = even_bounds(batch.size, count), int(self._seeds.integers(2**62))
        try:
            for index, phase in enumerate(functions.phases):
                self.failed_in_stage = not phase.is_pass
                if phase.is_pass:
                    self._run_pass(functions, index, values, bounds, seed)
                else:
                    values.update(functions.run_stage(index, values))
                    values.check_guesses(phase)
                    unchecked.difference_update(phase.nodes)
                values.forget(functions.unused_after[index])
            self.failed_in_stage = False
            outputs = [values[tensor] for tensor in self._program.outputs]
        except BaseException:
            functions.release_sums()
            raise
        finally:
            values.clear()  # A traceback would keep them alive during the next attempt.
        return StepResult(*packed_outputs(function, outputs))

    def _run_pass(
        self,
        functions: PhaseFunctions,
        index: int,
        values: "_Values",
        bounds: Sequence[tuple[int, int]],
        seed: int,
    ) -> None:
        phase, samples, masks = functions.phases[index], bounds[-1][1], functions.masks[index]
        if not phase.results:
            return
        # For the samples, and for what each mask selects: where each micro-batch starts and ends.
        edges: dict[Value | None, Array] = {None: np.array([0, *(stop for _, stop in bounds)])}
        for mask in masks:
            selected = np.count_nonzero(np.reshape(values[mask], (samples, -1)), axis=1)
            edges[mask] = np.concatenate([[0], np.cumsum(selected)])[edges[None]]

        arguments = [values.parts(need, phase, edges) for need in functions.arguments[index]]

        def micro_batch(turn: int) -> MicroBatch:
            rows = (it[[turn, turn + 1, -1]].tolist() for it in edges.values())
            shares = [Share(start, stop - start, total) for start, stop, total in rows]
            return MicroBatch(list(map(next, arguments)), seed, shares)

        parts: dict[Need, list[tf.Tensor]] = {}
        functions.begin_sums(index)
        for turn in range(len(bounds)):
            self._collect(parts, functions.run_pass(index, micro_batch(turn)))
        while parts:
            need, its_parts = parts.popitem()
            values[need.tensor] = join(its_parts, need.layout)

    def _collect(self, parts: dict[Need, list[tf.Tensor]], results: dict[Need, tf.Tensor]) -> None:
        """Adds a micro-batch's `results` to those of the earlier ones."""
        for need, part in results.items():
            earlier = parts.setdefault(need, [])
            if isinstance(need.layout, Rows):
                earlier.append(np.array(part) if need.tensor in self._on_host else part)
            elif need.layout and earlier:
                earlier[0] = COMBINE[need.layout](earlier[0], part)
            else:
                earlier[:] = [part]


class _Values(dict[Value, tf.Tensor]):
    """The whole batch's tensors that later phases still need. Sizes are made on demand."""

    def __init__(self, prepared: _Prepared, samples: int) -> None:
        self.partition, self._sizes, self._samples = prepared.partition, prepared.sizes, samples

    def __missing__(self, tensor: Value) -> tf.Tensor:
        if tensor in self._sizes:
            return self._sizes[tensor]
        value, rows = self.partition.sizes[tensor]
        if rows is None or rows.selection is None:
            return self._sizes.setdefault(tensor, tf.constant(value, tensor.dtype))
        mask, entry = np.asarray(self[rows.selection]), rows.axis if value.ndim else ()
        value = value.copy()
        value[entry] = value[entry] // mask.size * np.count_nonzero(mask)
        return self.setdefault(tensor, tf.constant(value, tensor.dtype))

    def forget(self, tensors: Sequence[Value]) -> None:
        """Keeps the masks, from which later phases may need a count."""
        masks = {rows.selection for _, rows in self.partition.sizes.values() if rows}
        for tensor in set(tensors) - masks:
            self.pop(tensor, None)

    def check_guesses(self, stage: Phase) -> None:
        for tensor, _ in stage.results:
            if tensor.producer in self.partition.guessed:
                expected = self.partition.shapes[tensor]
                if expected and expected[0] not in (None, self[tensor].shape[0]):
                    raise _WrongGuessError(tensor.producer)

    def parts(
        self, need: Need, phase: Phase, edges: Mapping[Value | None, Array]
    ) -> Iterator[tf.Tensor]:
        """Yields what each micro-batch has of a tensor."""
        tensor, rows = self[need.tensor], need.layout
        if not isinstance(rows, Rows):
            return repeat(tensor)
        parts = cut(tensor, rows, edges[rows.selection])
        if not rows.indexes:
            return parts
        table, axis = rows.indexes
        each = (self.partition.shapes[table][axis] or 0) // self._samples
        node = next(it for it, split in phase.nodes.items() if split and rows in split.operands)
        return map(partial(_counted_from_own_rows, node), parts, pairwise(edges[None] * each))


def _counted_from_own_rows(node: Node, part: tf.Tensor, bounds: tuple[int, int]) -> tf.Tensor:
    """Makes `node`'s indices into the whole batch's rows point into those within `bounds`."""
    indices, (start, stop) = np.array(part), map(int, bounds)
    along_batch = indices[..., 0] if node.op.endswith("Nd") else indices
    along_batch -= start
    if np.any((along_batch < 0) | (along_batch >= stop - start)):
        raise _WrongGuessError(node)
    return tf.constant(indices)
