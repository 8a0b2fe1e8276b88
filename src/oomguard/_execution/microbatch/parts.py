"""Cutting a tensor of the whole batch into micro-batches, and joining theirs, by its layout."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.host import host_tensor
from oomguard._coupling.layout import Layout, Rows, Total
from oomguard._types import Array

COMBINE = {
    Total.SUM: tf.add,
    Total.PRODUCT: tf.multiply,
    Total.MAX: tf.maximum,
    Total.MIN: tf.minimum,
    Total.ALL: tf.logical_and,
    Total.ANY: tf.logical_or,
}


def cut(tensor: tf.Tensor, rows: Rows, start: int, stop: int, count: int) -> tf.Tensor:
    """Returns the part for the samples from `start` to `stop`, of `count`."""
    each = tensor.shape[rows.axis] // rows.blocks // max(count, 1)
    # Cut where the tensor lies, so that only the micro-batch travels to the device.
    with tf.device(tensor.device):
        firsts = [(block * count + start) * each for block in range(rows.blocks)]
        if rows.blocks > 1:
            positions = np.add.outer(firsts, np.arange((stop - start) * each)).ravel()
            return tf.gather(tensor, positions, axis=rows.axis)
        return tensor[(slice(None),) * rows.axis + (slice(start * each, stop * each),)]


def join(parts: Sequence["tf.Tensor | Array"], layout: Layout) -> tf.Tensor:
    """Returns the whole batch's tensor. Parts that were moved to the host are joined there."""
    if not isinstance(layout, Rows):
        return parts[-1]
    axis, shape = layout.axis, list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    is_on_host = isinstance(parts[0], np.ndarray)
    if is_on_host and layout[:2] == (0, 1):
        return host_tensor(list(parts))
    if not is_on_host and layout.blocks == 1:
        return tf.concat(list(parts), axis)
    runs = math.prod(shape[:axis]) * layout.blocks
    if is_on_host:
        joined = np.concatenate([part.reshape(runs, -1) for part in parts], 1)
        return host_tensor([joined.reshape(shape)])
    return tf.reshape(tf.concat([tf.reshape(part, [runs, -1]) for part in parts], 1), shape)
