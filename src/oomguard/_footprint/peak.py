"""The memory that one call of a traced function needs, for any input shapes."""

from collections.abc import Sequence

import tensorflow as tf

from oomguard._footprint.facts import Fact
from oomguard._footprint.liveness import Timeline
from oomguard._footprint.program import read_function
from oomguard._footprint.shapes import ShapeInference


class StepMemory:
    """Sizes a function that was traced once, with unknown dimensions, without running it."""

    def __init__(
        self, function: tf.types.experimental.ConcreteFunction, *, jit_compile: bool
    ) -> None:
        self._program = read_function(function.graph, compiled=jit_compile)
        self._fed = len(function.graph.inputs) - len(function.graph.internal_captures)
        self._fed -= len(function.graph.deferred_internal_captures)
        self._inference = ShapeInference()

    @property
    def unsized(self) -> list[str]:
        """What could not be sized so far. An unknown dimension counts as 1."""
        return list(self._inference.unsized)

    def peak(self, input_shapes: Sequence[Sequence[int]]) -> int:
        """Returns the most bytes live at once: inputs and outputs included, variables not.

        Args:
            input_shapes: A full shape for each flat input that is not a capture, in order.
        """
        return self.timeline(input_shapes).peak

    def timeline(self, input_shapes: Sequence[Sequence[int]]) -> Timeline:
        if len(input_shapes) != self._fed:
            raise ValueError(f"Expected {self._fed} input shapes. Received: {input_shapes}")
        inputs = [Fact(tuple(map(int, shape))) for shape in input_shapes]
        return Timeline(self._inference.size(self._program, inputs), self._fed)
