"""Combining what a step returned for each micro-batch into what it would have for the batch."""

from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.host import host_tensor
from oomguard._execution.batch import concatenate
from oomguard._types import AnyTensor, Nest


def to_host(outputs: Nest) -> Nest:
    """Returns `outputs` in host memory, so that the device's copy can go."""

    def move(tensor: AnyTensor) -> AnyTensor:
        return host_tensor([np.asarray(tensor)]) if isinstance(tensor, tf.Tensor) else tensor

    return tf.nest.map_structure(move, outputs, expand_composites=True)


def join_outputs(
    outputs: Sequence[Nest],
    sizes: Sequence[int],
    running: Sequence[bool],
    *,
    summed: Collection[int] = (),
    predicting: bool = False,
) -> Nest:
    """Joins each output in the way that suits it.

    Args:
        running: Which are a metric's running result, and so the last micro-batch's.
        summed: The positions of those that add up. Other floats are averaged by `sizes`.
        predicting: Whether to concatenate every tensor, as Keras does between batches.
    """
    columns = zip(*map(tf.nest.flatten, outputs), strict=True)
    joined = []
    for position, (parts, is_running) in enumerate(zip(columns, running, strict=True)):
        last = parts[-1]
        if is_running or not tf.is_tensor(last):
            joined.append(last)
        elif last.shape.rank and (predicting or _are_rows(parts, sizes)):
            joined.append(_join_rows(parts))
        elif position in summed:
            joined.append(tf.constant(np.sum(parts, axis=0), last.dtype))
        elif last.dtype.is_floating:
            shares = np.divide(sizes, sum(sizes))
            joined.append(tf.constant(np.tensordot(shares, parts, 1), last.dtype))
        else:
            joined.append(last)
    return tf.nest.pack_sequence_as(outputs[-1], joined)


def _are_rows(parts: Sequence[AnyTensor], sizes: Sequence[int]) -> bool:
    lengths = [part.shape[0] for part in parts]
    return lengths == list(sizes) or len({tuple(part.shape) for part in parts}) > 1


def _join_rows(parts: Sequence[AnyTensor]) -> AnyTensor:
    shapes = sorted({tuple(part.shape) for part in parts})
    if isinstance(parts[0], tf.Tensor) and len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(
            "The batch had to be split, so each output should differ between micro-batches only "
            f"in its first dimension. Received one with the shapes {shapes}. Put the batch axis "
            "first and give the others a fixed size, or lower the batch size."
        )
    return concatenate(parts)
