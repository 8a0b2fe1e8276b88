"""Following each axis of the largest input through a graph, to its receptive field and stride."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from oomguard._coupling.flow import is_repeatable
from oomguard._coupling.operations import SHAPE_READERS
from oomguard._coupling.shapes import Shapes
from oomguard._coupling.ways import Call, UnknownError
from oomguard._footprint.program import Node, Program, Tensor
from oomguard._locality import rules
from oomguard._locality.tracks import Edit, NotLocalError, Track
from oomguard._planning.tiles import Axis
from oomguard._types import Shape


@dataclass
class Course:
    """One axis of the input, followed through the graph.

    Attributes:
        tracks: For each tensor that has the axis. Empty if the axis has to stay whole.
        obstacle: The operation that is not local, if there is one.
    """

    axis: Axis
    tracks: dict[Tensor, Track] = field(default_factory=dict)
    edits: dict[Node, Sequence[Edit]] = field(default_factory=dict)
    obstacle: Node | None = None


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
        self.courses = [self._follow(axis, length) for axis, length in enumerate(whole)]

    def _follow(self, index: int, length: int) -> Course:
        if length <= 1:
            return Course(Axis(length))
        course = Course(Axis(length, most_cut=length - 1))
        _note(course, self._arguments(index, length))
        for node in self.program.nodes:
            try:
                self._through(node, course)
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

    def _arguments(self, index: int, length: int) -> dict[Tensor, Track]:
        """Guesses which inputs share the axis, perhaps at a lower resolution, as a mask might.

        A wrong guess is safe: the axis is found not to be local where the two inputs are combined.
        """
        rank, tracks = len(self._inputs[self.largest]), {}
        for tensor, shape in zip(self.program.inputs, self._inputs, strict=False):
            own = shape[index] if index < len(shape) else 0
            if tensor.consumers and (own == length or (len(shape) == rank and 1 < own < length)):
                tracks[tensor] = Track(index, own, Fraction(1, round(length / own)))
        return tracks

    def _through(self, node: Node, course: Course) -> None:
        # Each tile would draw different random numbers, or write a variable again.
        if not is_repeatable(node):
            raise NotLocalError
        tracks = course.tracks
        given = {slot: tracks[it] for slot, it in enumerate(node.inputs) if it in tracks}
        if not given:
            return
        call = Call(node, self.shapes)
        if node.op in SHAPE_READERS:
            # The tile is told the whole input's shape, so what it computes from that is the same.
            for slot in range(call.result, len(call.tensors)):
                call.constant(slot)
            return

        if repeated := rules.repetition(call):
            (join, axis, times), track = repeated, given[1]
            factor = Fraction(times if axis == track.axis else 1)
            _note(course, {join.outputs[0]: track.stretched(int(track.length * factor), factor)})
            return

        outcome, results = None, node.outputs[:1]
        if node.op in rules.RULES and list(given) == [slot := rules.DATA_SLOTS.get(node.op, 0)]:
            outcome = rules.RULES[node.op](call, given[slot])
        if outcome is None:
            outcome, results = rules.index_by_index(call, given), node.outputs
        track, course.edits[node] = outcome
        _note(course, dict.fromkeys(results, track))

        for filled in (node.inputs[slot] for slot in rules.filled_operands(call)):
            source = filled.producer
            if not source or source.op != "Fill" or filled.consumers != [node]:
                raise NotLocalError
            tracks[filled], course.edits[source] = replace(track, axis=0), [Edit(0, 0)]


def _note(course: Course, tracks: dict[Tensor, Track]) -> None:
    """Records `tracks`, keeping tiles aligned to each and long enough for one correct element."""
    course.tracks.update(tracks)
    for track in tracks.values():
        axis = course.axis
        course.axis = replace(
            axis,
            stride=math.lcm(axis.stride, track.rate.denominator),
            most_cut=min(axis.most_cut, math.floor((track.correct - 1) / track.rate)),
        )
