"""Operations that resize, shuffle or normalise images."""

import math
from collections.abc import Iterable
from fractions import Fraction

from oomguard._ops.convolutions import has_channels_first, spatial_index
from oomguard._ops.factors import Call, Factor, row_by_row
from oomguard._ops.halos import Edit, NotLocalError, Outcome, Tiled, new_length
from oomguard._ops.rule import OpRule, Storage, each

# How many elements each kind of resizing reads beyond the nearest.
_REACH = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 2}


def _space_to_batch(call: Call, tiled: Tiled) -> Outcome:
    """Treats it as a window of one block. TensorFlow dilates a convolution with it."""
    blocks, index = call.constant(1), tiled.axis - 1
    if not 0 <= index < len(blocks):
        return tiled, ()
    block, padding = blocks[index], call.constant(2)[2 * index]
    return tiled.through_window(new_length(call, tiled), block, block, padding), ()


def _batch_to_space(call: Call, tiled: Tiled) -> Outcome:
    blocks, index = call.constant(1), tiled.axis - 1
    if not 0 <= index < len(blocks):
        if call.shape(call.result)[tiled.axis] % tiled.length:
            raise NotLocalError
        return tiled, ()
    block, crop = blocks[index], call.constant(2)[2 * index]
    return tiled.through_transposed_window(new_length(call, tiled), block, block, crop), ()


def _shuffle_pixels(call: Call, tiled: Tiled) -> Outcome | None:
    if spatial_index(call, tiled) is None:
        return None
    length = new_length(call, tiled)
    return tiled.stretched(length, Fraction(length, tiled.length)), ()


def resizes_regularly(call: Call) -> bool:
    """Whether resizing a tile samples it where resizing the whole input would.

    Otherwise, as from 51 to 101, the positions drift along the image, and a tile needs its own.
    """
    node, sizes = call.node, zip(call.shape(0)[1:3], call.shape(call.result)[1:3], strict=True)
    # Without half-pixel centres, the nearest neighbour hangs on how a ratio such as 1/3 rounds.
    is_on_edge = node.op == "ResizeNearestNeighbor" and not node.attributes["half_pixel_centers"]
    is_whole = all(max(pair) % min(pair) == 0 for pair in sizes)
    return is_whole and not (is_on_edge or node.attributes["align_corners"])


def _resize(call: Call, tiled: Tiled) -> Outcome | None:
    if (index := spatial_index(call, tiled)) is None:
        return None
    old, new = tiled.length, new_length(call, tiled)
    factor = Fraction(max(old, new), min(old, new)).limit_denominator(2) ** (1 if new > old else -1)
    if resizes_regularly(call):
        return tiled.stretched(new, factor, _REACH[call.node.op]), [Edit(1, index)]
    if call.node.op == "ResizeBicubic":
        raise NotLocalError
    drift = abs(old - new / factor)
    return tiled.stretched(new, factor, math.ceil(drift + 1 + max(1, old / new))), ()


def _batch_norm(call: Call) -> Iterable[Factor]:
    """Returns the batch axis as the factor in inference, and the channel axis in training.

    Keras 2's LayerNorm is a BatchNorm in training, with the samples on the channel axis.
    """
    is_gradient = "Grad" in call.node.op
    if not call.node.attributes["is_training"]:
        return row_by_row("rr", 1)(call) if is_gradient else call.factors([[0]], [[0]])
    is_first = call.node.attributes["data_format"].startswith(b"NC")
    image = [None] * (1 if is_first else len(call.axes(0)) - 1) + ["channel"]
    vector = ["channel"]
    if is_gradient:
        return call.factors([image, image, *[vector] * 3], [image, vector, vector])
    is_moving = call.shape(3) != (0,)
    return () if is_moving else call.factors([image, vector, vector], [image, *[vector] * 4])


def _batch_norm_window(call: Call, tiled: Tiled) -> Outcome:
    """Allows tiles along any axis but the channels if frozen, and only along those in training."""
    channels = 1 if has_channels_first(call) else len(call.shape(0)) - 1
    is_training = call.node.attributes["is_training"]
    if (tiled.axis == channels) != is_training or any(it.consumers for it in call.node.outputs[1:]):
        raise NotLocalError
    return tiled, ()


def filled_operands(call: Call) -> range:
    """Returns the slots that must hold one value, repeated along the first operand's tiled axis.

    Keras 2 runs LayerNorm as a fused BatchNorm with one channel for each position, and fills its
    scale and offset with constants.
    """
    is_training = call.node.op.startswith("FusedBatchNorm") and call.node.attributes["is_training"]
    return range(1, 3) if is_training else range(0)


_BY_IMAGE = OpRule(factors=row_by_row("r"))
_BATCH_NORM = OpRule(storage=Storage.IN_PLACE, window=_batch_norm_window)

RULES = {
    **dict.fromkeys(_REACH, _BY_IMAGE.but(window=_resize)),
    **each(
        "AdjustHue AdjustSaturation ResizeArea ResizeNearestNeighborGrad ScaleAndTranslate",
        _BY_IMAGE,
    ),
    **each("DepthToSpace LRN SpaceToDepth", _BY_IMAGE.but(window=_shuffle_pixels)),
    **each("FusedBatchNorm FusedBatchNormV2", _BATCH_NORM),
    **each(
        "ImageProjectiveTransformV3 ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad",
        OpRule(factors=row_by_row("rr")),
    ),
    "BatchToSpaceND": _BY_IMAGE.but(window=_batch_to_space),
    "FusedBatchNormGradV3": OpRule(factors=_batch_norm),
    "FusedBatchNormV3": _BATCH_NORM.but(factors=_batch_norm),
    "LRNGrad": OpRule(factors=row_by_row("rrr")),
    "SpaceToBatchND": _BY_IMAGE.but(window=_space_to_batch),
}
