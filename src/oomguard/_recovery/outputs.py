"""Combining what a step returned for each piece into what it would have for the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._keras_compat.data import host_tensor


def to_host(outputs: Any) -> Any:
    """Returns `outputs` in host memory, so that the device's copy can go."""

    def move(tensor: Any) -> Any:
        return host_tensor([np.asarray(tensor)]) if isinstance(tensor, tf.Tensor) else tensor

    return tf.nest.map_structure(move, outputs, expand_composites=True)


def join_pieces(
    outputs: Sequence[Any], sizes: Sequence[int], running: Sequence[bool], *, summed: bool = False
) -> Any:
    """Joins each output in one of three ways.

    A metric's running result is the last piece's. A tensor with a row for each sample is
    concatenated. Any other number is averaged by the pieces' sizes, or added up if `summed`.
    """
    columns = zip(*map(tf.nest.flatten, outputs), strict=True)
    joined = []
    for parts, is_running in zip(columns, running, strict=True):
        if is_running or not tf.is_tensor(parts[-1]):
            joined.append(parts[-1])
        elif all(part.shape[:1] == [size] for part, size in zip(parts, sizes, strict=True)):
            joined.append(concatenate(parts))
        elif parts[-1].dtype.is_floating:
            total = np.tensordot(
                np.ones(len(sizes)) if summed else np.divide(sizes, sum(sizes)), parts, 1
            )
            joined.append(tf.constant(total, parts[-1].dtype))
        else:
            joined.append(parts[-1])
    return tf.nest.pack_sequence_as(outputs[-1], joined)


def concatenate(parts: Sequence[Any]) -> Any:
    """Joins tensors along their first axis, in host memory."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], tf.Tensor):
        return host_tensor([np.atleast_1d(part) for part in parts])
    with tf.device("CPU"):
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        return tf.concat(list(parts), axis=0)
