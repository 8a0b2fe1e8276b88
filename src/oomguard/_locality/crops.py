"""Cropping a tile on its way through the model, so that later layers skip most of the overlap.

Most of a U-Net's receptive field comes from its coarse levels. Once those have run, much of the
tile is halo, and each finer level of the decoder can do without more of it.

A crop must be a multiple of every stride that is still to come. So the model is divided where that
stride falls, and each remainder is followed again as if it were a model of its own. The whole
model's halo, less that of the remainder by itself, is cropped ahead of the remainder.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from oomguard._ir.program import Node, Program, Value
from oomguard._locality.tiling import Tiling
from oomguard._ops.factors import KnownShapes
from oomguard._ops.rules import rule_of
from oomguard._planning.tiles import NO_CROP, Crop


def with_crops(tiling: Tiling, tilings: Sequence[Tiling], shapes: KnownShapes) -> Tiling:
    """Returns `tiling`, one of `tilings`, with crops if they are worth having."""
    strides = _strides_to_come(tiling, shapes.program)
    crops: dict[Node, Crop] = {}
    outer, largest = tiling.axis.stride, NO_CROP
    for stride in sorted(set(strides.values()), reverse=True):
        if stride == outer or outer % stride:  # Each remainder must lie within the one before.
            continue
        remainder = [node for node in shapes.program.nodes if stride % strides[node] == 0]
        entries = _entries(remainder, tiling)
        if all(_can_be_cropped(tensor, tiling, tilings, shapes) for tensor in entries):
            crop = _crop_ahead_of(remainder, entries, stride, tiling, shapes)
            if any(crop):
                crops.update(dict.fromkeys(remainder, crop))
                outer, largest = stride, crop

    # Crops cost more tiles at the input's ends, which a model with a light decoder never regains.
    cropped = sum(shapes.bytes(tensor) for tensor in tiling.layouts if tensor.producer in crops)
    if 2 * cropped < sum(map(shapes.bytes, tiling.layouts)):
        return tiling
    return replace(tiling, axis=replace(tiling.axis, crop=largest), crops=crops)


def _strides_to_come(tiling: Tiling, program: Program) -> dict[Node, int]:
    """Returns, for each operation, the total stride of it and of all that follows from it."""
    strides: dict[Node, int] = {}
    for node in reversed(program.nodes):
        tensors = [*node.inputs, *node.outputs]
        if node.op == "ConcatV2" and (split := _repeating_split(node, tiling)):
            tensors += split.inputs  # The two run as one operation.
        own = (tiling.layouts[it].rate.denominator for it in tensors if it in tiling.layouts)
        users = (user for tensor in node.outputs for user in tensor.consumers)
        later = (strides[user] for user in users if not rule_of(user).returns_shapes)
        strides[node] = math.lcm(*own, *later)
    return strides


def _repeating_split(join: Node, tiling: Tiling) -> Node | None:
    """Returns the `Split` of a `repetition` that ends in `join`, whose operands are not tiled."""
    first = join.inputs[0]
    return (
        first.producer
        if join.outputs[0] in tiling.layouts and first not in tiling.layouts
        else None
    )


def _entries(remainder: Sequence[Node], tiling: Tiling) -> set[Value]:
    """Returns the tensors with the axis that `remainder` reads from the rest of the model."""
    inside = set(remainder)
    read = (it for node in remainder if not rule_of(node).returns_shapes for it in node.inputs)
    return {tensor for tensor in read if tensor in tiling.layouts and tensor.producer not in inside}


def _can_be_cropped(
    tensor: Value, tiling: Tiling, tilings: Sequence[Tiling], shapes: KnownShapes
) -> bool:
    """Whether `tensor` has the axis as one of its own, and not merged with another."""
    tiled, shape = tiling.layouts[tensor], shapes.of(tensor)
    sharing = sum(it.layouts[tensor].axis == tiled.axis for it in tilings if tensor in it.layouts)
    return shape is not None and shape[tiled.axis] == tiled.length and sharing == 1


def _crop_ahead_of(
    remainder: Sequence[Node], entries: set[Value], stride: int, tiling: Tiling, shapes: KnownShapes
) -> Crop:
    """Returns the largest crop that leaves every output's correct part as it is."""
    fresh = {tensor: replace(tiling.layouts[tensor], halo=(0, 0)) for tensor in entries}
    alone = Tiling.starting_at(fresh, tiling.axis.length)
    for node in remainder:
        alone.follow(node, shapes)

    outputs = [it for it in shapes.program.outputs if it in alone.layouts and it not in entries]

    def spare(end: int) -> int:
        pairs = ((tiling.layouts[tensor], alone.layouts[tensor]) for tensor in outputs)
        elements = ((whole.halo[end] - own.halo[end]) / whole.rate for whole, own in pairs)
        return min(elements, default=0) // stride * stride

    crop = Crop(spare(0), spare(1))
    leaves_enough = tiling.axis.most_cut + sum(crop) <= alone.axis.most_cut
    return crop if leaves_enough else NO_CROP
