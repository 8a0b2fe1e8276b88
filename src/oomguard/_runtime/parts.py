"""Cutting a tensor of the whole batch into micro-batches, and joining theirs, by its layout."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.host import ALIGNMENT, host_tensor
from oomguard._ir.layout import Layout, Rows, Total
from oomguard._sizes import KIB
from oomguard._types import Array

COMBINE = {
    Total.SUM: tf.add,
    Total.PRODUCT: tf.multiply,
    Total.MAX: tf.maximum,
    Total.MIN: tf.minimum,
    Total.ALL: tf.logical_and,
    Total.ANY: tf.logical_or,
}
_SPLIT_ON_A_GPU = tf.float16, tf.float32, tf.float64
_NEGLIGIBLE_COPY = 16 * KIB


def cut(tensor: tf.Tensor, rows: Rows, edges: Array) -> Iterator[tf.Tensor]:
    """Yields the parts between `edges`, which count samples, or the rows that a mask selects."""
    each = tensor.shape[rows.axis] // rows.blocks // max(int(edges[-1]), 1)
    edges = edges * each
    if rows[:2] != (0, 1) or not _splits_for_free(tensor):
        yield from (_part(tensor, rows, start, stop) for start, stop in pairwise(edges.tolist()))
        return
    # A separate call ahead of each micro-batch would add a sixth to a short step.
    with tf.device(tensor.device):
        parts = tf.split(tensor, np.diff(edges).tolist())[::-1]
    while parts:  # A part that is kept would keep its copy on the GPU.
        yield parts.pop()


def _splits_for_free(tensor: tf.Tensor) -> bool:
    """Whether its parts share its memory, as aligned rows do, or else take next to none."""
    has_kernel = tensor.dtype in _SPLIT_ON_A_GPU or (
        tensor.dtype.is_integer and "CPU" in tensor.device
    )
    if not has_kernel:
        return False
    row = math.prod(tensor.shape[1:]) * tensor.dtype.size
    return row % ALIGNMENT == 0 or row * tensor.shape[0] <= _NEGLIGIBLE_COPY


def _part(tensor: tf.Tensor, rows: Rows, start: int, stop: int) -> tf.Tensor:
    """Returns the rows from `start` to `stop` of each block."""
    # Cut where the tensor lies, so that only the micro-batch travels to the device.
    with tf.device(tensor.device):
        if rows.blocks == 1:
            return tensor[(slice(None),) * rows.axis + (slice(start, stop),)]
        firsts = np.arange(rows.blocks) * (tensor.shape[rows.axis] // rows.blocks)
        positions = np.add.outer(firsts, np.arange(start, stop)).ravel()
        return tf.gather(tensor, positions, axis=rows.axis)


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
