"""The longest pass of a partition, traced for one shape, so that it can be sized and recomputed."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from oomguard._coupling.layout import Rows
from oomguard._coupling.partition import Partition
from oomguard._coupling.placement import Need
from oomguard._execution.microbatch.functions import PhaseFunctions
from oomguard._execution.microbatch.rewrite import spec_of
from oomguard._execution.trace import TracedStep
from oomguard._types import Function, Shape


class SizedPass:
    """The usual function of a pass takes its sizes as arguments, which no estimate can follow.

    Attributes:
        function: The pass for micro-batches of `samples[0]` out of `samples[1]`, with no sums.
        shapes: The largest shapes of its arguments.
        sums: The places of the results that add up over micro-batches, such as gradients.
    """

    def __init__(
        self,
        trace: TracedStep,
        partition: Partition,
        functions: PhaseFunctions,
        samples: tuple[int, int],
    ) -> None:
        self._partition, self._functions, self._samples = partition, functions, samples
        self._index = index = partition.longest_pass
        needs, phase = functions.arguments[index], functions.phases[index]
        self.sums = [place for place, need in enumerate(phase.results) if need in phase.sums]
        sizes = {
            position: partition.sizes[need.tensor][0]
            for position, need in enumerate(needs)
            if need.layout is None and partition.sizes.get(need.tensor, (None, True))[1] is None
        }

        def compute(*arguments: tf.Tensor) -> list[tf.Tensor]:
            given = [
                tf.constant(sizes[position], argument.dtype) if position in sizes else argument
                for position, argument in enumerate(arguments)
            ]
            return functions.compute_pass(index, samples, given)

        numbers = tf.TensorSpec([2 + len(functions.masks[index]), 3], tf.int64)
        self.shapes = [*map(self._shape, needs), tuple(numbers.shape)]
        self.function = trace.compile(compute, *map(self._spec, needs), numbers, xla=True)

    @contextmanager
    def run_by(self, substitute: Function) -> Iterator[None]:
        self._functions.substitutes[self._index] = substitute
        try:
            yield
        finally:
            del self._functions.substitutes[self._index]

    def _shape(self, need: Need) -> Shape:
        shape = [1 if it is None else it for it in self._partition.shapes[need.tensor]]
        if isinstance(need.layout, Rows):
            shape[need.layout.axis] = shape[need.layout.axis] * self._samples[0] // self._samples[1]
        return tuple(shape)

    def _spec(self, need: Need) -> tf.TensorSpec:
        is_fixed = isinstance(need.layout, Rows) and not need.layout.selection
        return tf.TensorSpec(self._shape(need), need.tensor.dtype) if is_fixed else spec_of(*need)
