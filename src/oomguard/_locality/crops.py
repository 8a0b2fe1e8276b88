"""Cropping a tile on its way through the model, so that later layers skip most of the overlap.

Most of a U-Net's receptive field comes from its coarse levels. Once those have run, much of the
tile is known to be wrong, and each finer level of the decoder can do without more of it.

A crop must be a multiple of every stride that is still to come. So the model is divided where that
stride falls, and each remainder is followed again as if it were a model of its own. What the whole
model gets wrong, and the remainder by itself would not, is cropped ahead of the remainder.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from oomguard._coupling.operations import SHAPE_READERS
from oomguard._coupling.shapes import Shapes
from oomguard._ir.program import Node, Program, Value
from oomguard._locality.course import Course
from oomguard._planning.tiles import NO_CROP, Crop


def with_crops(course: Course, courses: Sequence[Course], shapes: Shapes) -> Course:
    """Returns `course`, one of `courses`, with crops if they are worth having."""
    strides = _strides_to_come(course, shapes.program)
    crops: dict[Node, Crop] = {}
    outer, largest = course.axis.stride, NO_CROP
    for stride in sorted(set(strides.values()), reverse=True):
        if stride == outer or outer % stride:  # Each remainder must lie within the one before.
            continue
        remainder = [node for node in shapes.program.nodes if stride % strides[node] == 0]
        entries = _entries(remainder, course)
        if all(_can_be_cropped(tensor, course, courses, shapes) for tensor in entries):
            crop = _crop_ahead_of(remainder, entries, stride, course, shapes)
            if any(crop):
                crops.update(dict.fromkeys(remainder, crop))
                outer, largest = stride, crop

    # Crops cost more tiles at the input's ends, which a model with a light decoder never regains.
    cropped = sum(shapes.bytes(tensor) for tensor in course.tracks if tensor.producer in crops)
    if 2 * cropped < sum(map(shapes.bytes, course.tracks)):
        return course
    return replace(course, axis=replace(course.axis, crop=largest), crops=crops)


def _strides_to_come(course: Course, program: Program) -> dict[Node, int]:
    """Returns, for each operation, the total stride of it and of all that follows from it."""
    strides: dict[Node, int] = {}
    for node in reversed(program.nodes):
        tensors = [*node.inputs, *node.outputs]
        if node.op == "ConcatV2" and (split := _repeating_split(node, course)):
            tensors += split.inputs  # The two run as one operation.
        own = (course.tracks[it].rate.denominator for it in tensors if it in course.tracks)
        users = (user for tensor in node.outputs for user in tensor.consumers)
        later = (strides[user] for user in users if user.op not in SHAPE_READERS)
        strides[node] = math.lcm(*own, *later)
    return strides


def _repeating_split(join: Node, course: Course) -> Node | None:
    """Recognises the end of a `rules.repetition`, which has a track though its operands do not."""
    first = join.inputs[0]
    return (
        first.producer if join.outputs[0] in course.tracks and first not in course.tracks else None
    )


def _entries(remainder: Sequence[Node], course: Course) -> set[Value]:
    """Returns the tensors with the axis that `remainder` reads from the rest of the model."""
    inside = set(remainder)
    read = (it for node in remainder if node.op not in SHAPE_READERS for it in node.inputs)
    return {tensor for tensor in read if tensor in course.tracks and tensor.producer not in inside}


def _can_be_cropped(
    tensor: Value, course: Course, courses: Sequence[Course], shapes: Shapes
) -> bool:
    """Whether `tensor` has the axis as one of its own, and not merged with another."""
    track, shape = course.tracks[tensor], shapes.of(tensor)
    sharing = sum(it.tracks[tensor].axis == track.axis for it in courses if tensor in it.tracks)
    return shape is not None and shape[track.axis] == track.length and sharing == 1


def _crop_ahead_of(
    remainder: Sequence[Node], entries: set[Value], stride: int, course: Course, shapes: Shapes
) -> Crop:
    """Returns the largest crop that leaves every output's correct part as it is."""
    fresh = {tensor: replace(course.tracks[tensor], halo=(0, 0)) for tensor in entries}
    alone = Course.starting_at(fresh, course.axis.length)
    for node in remainder:
        alone.follow(node, shapes)

    outputs = [it for it in shapes.program.outputs if it in alone.tracks and it not in entries]

    def spare(end: int) -> int:
        pairs = ((course.tracks[tensor], alone.tracks[tensor]) for tensor in outputs)
        elements = ((whole.halo[end] - own.halo[end]) / whole.rate for whole, own in pairs)
        return min(elements, default=0) // stride * stride

    crop = Crop(spare(0), spare(1))
    leaves_enough = course.axis.most_cut + sum(crop) <= alone.axis.most_cut
    return crop if leaves_enough else NO_CROP
