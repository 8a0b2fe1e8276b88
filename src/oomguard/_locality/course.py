"""One axis of the input, followed through a graph one operation at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from oomguard._coupling.factors import Call
from oomguard._coupling.operations import SHAPE_READERS
from oomguard._coupling.shapes import Shapes
from oomguard._ir.effects import is_repeatable
from oomguard._ir.program import Node, Value
from oomguard._locality import rules
from oomguard._locality.tracks import Edit, NotLocalError, Track
from oomguard._planning.tiles import NO_CROP, Axis, Crop


@dataclass
class Course:
    """What is known about the axis so far.

    Attributes:
        tracks: For each tensor that has the axis. Empty if the axis has to stay whole.
        crops: For each operation that runs on only a part of the tile.
        obstacle: The operation that is not local, if there is one.
    """

    axis: Axis
    tracks: dict[Value, Track] = field(default_factory=dict)
    edits: dict[Node, Sequence[Edit]] = field(default_factory=dict)
    crops: dict[Node, Crop] = field(default_factory=dict)
    obstacle: Node | None = None

    @staticmethod
    def starting_at(tracks: dict[Value, Track], length: int) -> "Course":
        course = Course(Axis(length, most_cut=length - 1))
        course._note(tracks)
        return course

    def crop_at(self, node: Node | None) -> Crop:
        """The crop of the tile that `node` reads and writes. None stands for the inputs."""
        return self.crops.get(node, NO_CROP) if node else NO_CROP

    def follow(self, node: Node, shapes: Shapes) -> None:
        """Adds the tracks of `node`'s results, or raises `NotLocalError`."""
        # Each tile would draw different random numbers, or write a variable again.
        if not is_repeatable(node):
            raise NotLocalError
        tracks = self.tracks
        given = {slot: tracks[it] for slot, it in enumerate(node.inputs) if it in tracks}
        if not given:
            return
        call = Call(node, shapes)
        if node.op in SHAPE_READERS:
            # The tile is told the whole input's shape, so what it computes from that is the same.
            for slot in range(call.result, len(call.tensors)):
                call.constant(slot)
            return

        if repeated := rules.repetition(call):
            (join, axis, times), track = repeated, given[1]
            factor = Fraction(times if axis == track.axis else 1)
            self._note({join.outputs[0]: track.stretched(int(track.length * factor), factor)})
            return

        outcome, results = None, node.outputs[:1]
        if node.op in rules.RULES and list(given) == [slot := rules.DATA_SLOTS.get(node.op, 0)]:
            outcome = rules.RULES[node.op](call, given[slot])
        if outcome is None:
            outcome, results = rules.index_by_index(call, given), node.outputs
        track, self.edits[node] = outcome
        self._note(dict.fromkeys(results, track))

        for filled in (node.inputs[slot] for slot in rules.filled_operands(call)):
            source = filled.producer
            if not source or source.op != "Fill" or filled.consumers != (node,):
                raise NotLocalError
            tracks[filled], self.edits[source] = replace(track, axis=0), [Edit(0, 0)]

    def _note(self, tracks: dict[Value, Track]) -> None:
        """Keeps tiles aligned to each track, and long enough for one correct element of it."""
        self.tracks.update(tracks)
        for track in tracks.values():
            self.axis = replace(
                self.axis,
                stride=math.lcm(self.axis.stride, track.rate.denominator),
                most_cut=min(self.axis.most_cut, math.floor((track.correct - 1) / track.rate)),
            )
