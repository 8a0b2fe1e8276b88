"""Following each axis of the largest input through a graph, to its receptive field and stride."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from oomguard._coupling.factors import UnknownError
from oomguard._coupling.shapes import Shapes
from oomguard._ir.program import Program, Value
from oomguard._locality.course import Course
from oomguard._locality.crops import with_crops
from oomguard._locality.tracks import NotLocalError, Track
from oomguard._planning.tiles import Axis
from oomguard._types import Shape


class Locality:
    """How `program` can run on tiles of inputs of the given shapes.

    Attributes:
        largest: The position of the input in whose elements tiles are measured.
        courses: One for each of its axes, the batch axis included.
    """

    def __init__(self, program: Program, inputs: Sequence[Shape]) -> None:
        self.program, self._inputs = program, inputs
        self.largest = max(range(len(inputs)), key=lambda position: math.prod(inputs[position]))
        whole = inputs[self.largest]
        self.shapes = Shapes.infer(program, inputs, whole[0] if whole else 1)
        courses = [self._follow(axis, length) for axis, length in enumerate(whole)]
        self.courses = [with_crops(course, courses, self.shapes) for course in courses]

    def _follow(self, index: int, length: int) -> Course:
        if length <= 1:
            return Course(Axis(length))
        course = Course.starting_at(self._arguments(index, length), length)
        for node in self.program.nodes:
            try:
                course.follow(node, self.shapes)
            except (NotLocalError, UnknownError):
                return Course(Axis(length), obstacle=node)
            if course.axis.most_cut < course.axis.stride:  # The receptive field spans the axis.
                return Course(Axis(length), obstacle=node)

        overlap = 0
        for output in self.program.outputs:
            shape = self.shapes.of(output)
            if track := course.tracks.get(output):
                if shape is None or shape[track.axis] != track.length:
                    return Course(Axis(length), obstacle=output.producer)
                overlap = max(overlap, math.ceil(length - track.correct / track.rate))
        course.axis = replace(course.axis, overlap=overlap)
        return course

    def _arguments(self, index: int, length: int) -> dict[Value, Track]:
        """Guesses which inputs share the axis, perhaps at a lower resolution, as a mask might.

        A wrong guess is safe: the axis is found not to be local where the two inputs are combined.
        """
        rank, tracks = len(self._inputs[self.largest]), {}
        for tensor, shape in zip(self.program.inputs, self._inputs, strict=False):
            own = shape[index] if index < len(shape) else 0
            if tensor.consumers and (own == length or (len(shape) == rank and 1 < own < length)):
                tracks[tensor] = Track(index, own, Fraction(1, round(length / own)))
        return tracks
