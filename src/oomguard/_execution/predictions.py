"""Joining the predictions of several batches, each output along its own batch axis.

That is not always the first: a transformer's cached keys and values have it second.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.callables import paths_in
from oomguard._compat.tensorflow.host import host_tensor
from oomguard._coupling.shapes import Shapes
from oomguard._execution.batch import concatenate
from oomguard._runtime.read import read_function
from oomguard._types import AnyTensor, ConcreteFunction, Nest, Shape


def find_batch_axes(function: ConcreteFunction, inputs: Sequence[Sequence[Shape]]) -> list[int]:
    """Returns, for each flat output, the axis that grows with the batch, or else the first.

    Args:
        inputs: The shapes of the flat arguments, for each of two batch sizes.
    """
    outputs = tf.nest.flatten(function.structured_outputs)
    is_dense = all(it is None or isinstance(it, tf.Tensor) for it in outputs)
    if not is_dense or all(it is None or _has_static_rows(it) for it in outputs):
        return [0] * len(outputs)
    program = read_function(function.graph, compiled=False)
    small, large = (Shapes.infer(program, shapes, shapes[0][0]) for shapes in inputs)

    axes = []
    for tensor in program.outputs:
        lengths = zip(small.of(tensor) or (), large.of(tensor) or (), strict=False)
        growing = [axis for axis, (few, many) in enumerate(lengths) if few != many]
        axes.append(growing[0] if len(growing) == 1 else 0)
    return [0 if output is None else axes.pop(0) for output in outputs]


def _has_static_rows(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 0 or tensor.shape[1:].is_fully_defined()


def mark_batch_axes(outputs: Nest, axes: Sequence[int]) -> None:
    """Leaves each axis with its tensor, for `join`: Keras gives that nothing but the tensors."""
    for output, axis in zip(tf.nest.flatten(outputs), axes, strict=False):
        if axis:
            output._oomguard_batch_axis = axis


def join(parts: Sequence[AnyTensor]) -> AnyTensor | None:
    """Joins one output of each batch in host memory; None if they differ along another axis."""
    if not isinstance(parts[0], tf.Tensor):
        return concatenate(parts)
    axis = getattr(parts[-1], "_oomguard_batch_axis", 0)
    if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
        return None
    if axis == 0 or len(parts) == 1:
        return concatenate(parts)
    joined = host_tensor([np.concatenate(parts, axis)])
    mark_batch_axes(joined, [axis])
    return joined


def join_all(outputs: Sequence[Nest]) -> Nest:
    """Joins every output of the batches, which all have one structure."""
    joined, columns = [], zip(*map(tf.nest.flatten, outputs), strict=True)
    for name, parts in zip(paths_in(outputs[0]), columns, strict=True):
        joined.append(None if parts[0] is None else join(parts))
        if joined[-1] is None and parts[0] is not None:
            raise ValueError(
                f"`outputs{name}` should differ between batches only along its batch axis. "
                f"Received the shapes {sorted({tuple(part.shape) for part in parts})}."
            )
    return tf.nest.pack_sequence_as(outputs[0], joined)
