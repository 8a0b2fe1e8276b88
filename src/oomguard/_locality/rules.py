"""How each operation that slides, pads, crops, resizes or reshapes changes a `Track`.

A rule gets the track of the operand that `DATA_SLOTS` names, or of the first. It returns the first
result's, and the edits that a tile needs. None passes the operation on to `index_by_index`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TypeAlias

from oomguard._coupling.factors import Call
from oomguard._coupling.rules import RULES as FACTORS
from oomguard._ir.program import Node
from oomguard._ir.slices import sliced_axes
from oomguard._locality.tracks import Edit, NotLocalError, Track

Outcome: TypeAlias = tuple[Track, Sequence[Edit]]
Rule: TypeAlias = Callable[[Call, Track], Outcome | None]

# How many elements each kind of resizing reads beyond the nearest.
_REACH = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 2}


def index_by_index(call: Call, given: Mapping[int, Track]) -> Outcome:
    """For an operation that treats each index of the axis alone, as it would each sample.

    `given` has the operands' tracks, by slot.
    """
    results = set(range(call.result, len(call.tensors)))
    for factor in FACTORS[call.node.op](call) if call.node.op in FACTORS else ():
        # Any other operand with this axis, such as a position embedding, would have to be cut too.
        operands = {slot: axis for slot, axis in factor.axes.items() if slot not in results}
        is_along_tracks = operands == {slot: track.axis for slot, track in given.items()}
        if not is_along_tracks or factor.indices or not results <= factor.axes.keys():
            continue
        lengths = {call.shape(slot)[axis] for slot, axis in factor.axes.items()}
        if len(lengths) == len({(it.length, it.rate) for it in given.values()}) == 1:
            before, after = map(max, zip(*(it.halo for it in given.values()), strict=True))
            track = replace(given[min(given)], axis=factor.axes[call.result], halo=(before, after))
            return track, [Edit(slot, entries[0]) for slot, entries in factor.counts.items()]
    raise NotLocalError


def _spatial_index(call: Call, track: Track) -> int | None:
    """Returns which of the spatial axes the track is on; None for the batch axis."""
    index = track.axis - (2 if _has_channels_first(call) else 1)
    if track.axis and not 0 <= index < len(call.shape(call.result)) - 2:
        raise NotLocalError
    return index if track.axis else None


def _has_channels_first(call: Call) -> bool:
    is_named = "data_format" in call.node.attributes
    return is_named and call.node.attributes["data_format"].startswith(b"NC")


def is_grouped(convolution: Call) -> bool:
    channels = convolution.shape(0)[1 if _has_channels_first(convolution) else -1]
    return channels != convolution.shape(1)[-2]


def _new_length(call: Call, track: Track) -> int:
    """Returns the result's length along the track, for an operation that slides along it."""
    if call.shape(DATA_SLOTS.get(call.node.op, 0))[track.axis] != track.length:
        raise NotLocalError  # The window would run from one row into the next.
    return call.shape(call.result)[track.axis]


def _window(call: Call, axis: int, index: int, long: int, short: int) -> tuple[int, int, int]:
    """Returns the size, stride and leading padding of a window that makes `short` from `long`."""
    node = call.node
    size = node.attributes["ksize"][axis] if "ksize" in node.attributes else call.shape(1)[index]
    if "dilations" in node.attributes:
        size = (size - 1) * node.attributes["dilations"][axis] + 1
    stride = node.attributes["strides"][axis]
    if node.attributes["padding"] == b"EXPLICIT":
        return size, stride, node.attributes["explicit_paddings"][2 * axis]
    is_same = node.attributes["padding"] == b"SAME"
    return size, stride, max((short - 1) * stride + size - long, 0) // 2 if is_same else 0


def _sliding(call: Call, track: Track) -> Outcome | None:
    if (index := _spatial_index(call, track)) is None:
        return None
    length = _new_length(call, track)
    return track.through_window(length, *_window(call, track.axis, index, track.length, length)), ()


def _transposed(call: Call, track: Track) -> Outcome | None:
    if (index := _spatial_index(call, track)) is None:
        return None
    length = _new_length(call, track)
    window = _window(call, track.axis, index, length, track.length)
    if len(call.constant(0)) != len(call.shape(call.result)):
        raise NotLocalError
    return track.through_transposed_window(length, *window), [Edit(0, track.axis)]


def _pad(call: Call, track: Track) -> Outcome | None:
    before, after = call.constant(1)[2 * track.axis : 2 * track.axis + 2]
    if not (before or after):
        return None
    if call.node.op == "MirrorPad":  # What it mirrors must be correct too.
        track = track.stretched(track.length, Fraction(1), reach=max(before, after))
    return track.through_window(_new_length(call, track), 1, 1, before), ()


def _slice(call: Call, track: Track) -> Outcome:
    edits = [Edit(2, track.axis)]
    if call.shape(0)[track.axis] == call.shape(call.result)[track.axis]:
        return track, edits
    return track.through_window(
        _new_length(call, track), 1, 1, -call.constant(1)[track.axis]
    ), edits


def _strided_slice(call: Call, track: Track) -> Outcome:
    old, strides = call.shape(0), call.constant(3)
    axes = sliced_axes(call.node.attributes, len(strides), len(old))
    entry, _, target, has_begin, _ = next(it for it in axes if it.source == track.axis)
    if target is None or (entry is not None and strides[entry] < 0):
        raise NotLocalError
    if entry is None:
        return replace(track, axis=target), ()

    stride, whole = strides[entry], old[track.axis]
    begin = slice(call.constant(1)[entry], None).indices(whole)[0] if has_begin else 0
    length = call.shape(call.result)[target]
    edits = [Edit(1, entry, 0, begin), Edit(2, entry, stride, begin)]
    if length != whole:
        if track.length != whole:
            raise NotLocalError
        track = track.through_window(length, 1, stride, -begin)
    return replace(track, axis=target), edits


def _space_to_batch(call: Call, track: Track) -> Outcome:
    """With `_batch_to_space`, this is how TensorFlow dilates a convolution."""
    blocks, index = call.constant(1), track.axis - 1
    if not 0 <= index < len(blocks):
        return track, ()
    block, padding = blocks[index], call.constant(2)[2 * index]
    return track.through_window(_new_length(call, track), block, block, padding), ()


def _batch_to_space(call: Call, track: Track) -> Outcome:
    blocks, index = call.constant(1), track.axis - 1
    if not 0 <= index < len(blocks):
        if call.shape(call.result)[track.axis] % track.length:
            raise NotLocalError
        return track, ()
    block, crop = blocks[index], call.constant(2)[2 * index]
    return track.through_transposed_window(_new_length(call, track), block, block, crop), ()


def _shuffle_pixels(call: Call, track: Track) -> Outcome | None:
    if _spatial_index(call, track) is None:
        return None
    length = _new_length(call, track)
    return track.stretched(length, Fraction(length, track.length)), ()


def resizes_regularly(call: Call) -> bool:
    """Whether resizing a tile samples it where resizing the whole input would.

    Otherwise, as from 51 to 101, the positions drift along the image, and a tile needs its own.
    """
    node, sizes = call.node, zip(call.shape(0)[1:3], call.shape(call.result)[1:3], strict=True)
    # Without half-pixel centres, the nearest neighbour hangs on how a ratio such as 1/3 rounds.
    is_on_edge = node.op == "ResizeNearestNeighbor" and not node.attributes["half_pixel_centers"]
    is_whole = all(max(pair) % min(pair) == 0 for pair in sizes)
    return is_whole and not (is_on_edge or node.attributes["align_corners"])


def _resize(call: Call, track: Track) -> Outcome | None:
    if (index := _spatial_index(call, track)) is None:
        return None
    old, new = track.length, _new_length(call, track)
    factor = Fraction(max(old, new), min(old, new)).limit_denominator(2) ** (1 if new > old else -1)
    if resizes_regularly(call):
        return track.stretched(new, factor, _REACH[call.node.op]), [Edit(1, index)]
    if call.node.op == "ResizeBicubic":
        raise NotLocalError
    drift = abs(old - new / factor)
    return track.stretched(new, factor, math.ceil(drift + 1 + max(1, old / new))), ()


def _batch_norm(call: Call, track: Track) -> Outcome:
    """Frozen BatchNorm is local along all axes but the channels; in training, only along those."""
    channels = 1 if _has_channels_first(call) else len(call.shape(0)) - 1
    is_training = call.node.attributes["is_training"]
    if (track.axis == channels) != is_training or any(it.consumers for it in call.node.outputs[1:]):
        raise NotLocalError
    return track, ()


def filled_operands(call: Call) -> range:
    """Returns the slots that must hold one value, repeated along the first operand's track.

    Keras 2 runs LayerNorm as a fused BatchNorm with one channel for each position, and fills its
    scale and offset with constants.
    """
    is_training = RULES.get(call.node.op) is _batch_norm and call.node.attributes["is_training"]
    return range(1, 3) if is_training else range(0)


def repetition(split: Call) -> tuple[Node, int, int] | None:
    """Recognises Keras 2's upsampling in 1D and 3D: split into single elements, each joined again.

    Returns the concatenation, its axis, and how often it repeats each element.
    """
    parts = split.node.outputs
    users = {user for part in parts for user in part.consumers}
    if split.node.op != "Split" or len(users) != 1 or (join := users.pop()).op != "ConcatV2":
        return None
    (axis,), times = split.named_axes(0, of=1), len(join.inputs[:-1]) // len(parts)
    is_repeated = join.inputs[:-1] == tuple(part for part in parts for _ in range(times))
    is_same_axis = Call(join, split.shapes).named_axes(-2) == [axis]
    is_single = split.shape(1)[axis] == len(parts)
    return (join, axis, times) if is_repeated and is_same_axis and is_single else None


def _reshape(call: Call, track: Track) -> Outcome:
    """A reshape keeps the elements' order, so the track moves to one axis of the result."""
    old, new = call.shape(0), call.shape(call.result)
    runs = math.prod(old[: track.axis + 1]) // track.length
    axis = next(it for it in range(len(new)) if math.prod(new[: it + 1]) > runs)
    length, remainder = divmod(math.prod(new[: axis + 1]), runs)
    if remainder or new[axis] % length:
        raise NotLocalError
    track = replace(track.stretched(length, Fraction(length, track.length)), axis=axis)
    return track, [Edit(1, axis)] if call.node.op == "Reshape" else ()


def _each(kinds: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(kinds.split(), rule)


RULES: dict[str, Rule] = {
    **_each("AvgPool AvgPool3D Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D", _sliding),
    **_each("Conv2DBackpropInput Conv3DBackpropInputV2", _transposed),
    **_each("DepthToSpace LRN SpaceToDepth", _shuffle_pixels),
    **_each("ExpandDims Reshape Squeeze", _reshape),
    **_each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", _batch_norm),
    **_each("MirrorPad Pad PadV2", _pad),
    **dict.fromkeys(_REACH, _resize),
    "BatchToSpaceND": _batch_to_space,
    "Slice": _slice,
    "SpaceToBatchND": _space_to_batch,
    "StridedSlice": _strided_slice,
}
DATA_SLOTS = {"Conv2DBackpropInput": 2, "Conv3DBackpropInputV2": 2}
