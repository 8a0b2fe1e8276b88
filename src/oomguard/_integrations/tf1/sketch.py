"""Comparing two sets of gradients by a small sample of their elements."""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from oomguard._types import Array

TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-3, 3e-2
_LENGTH = 1024


def sample_of(tensor: tf.Tensor) -> tf.Tensor:
    # An odd stride visits every column of the usual power-of-two layer.
    return tf.reshape(tensor, [-1])[:: tensor.shape.num_elements() // _LENGTH | 1]


def sketches_agree(
    first: Sequence[Array], second: Sequence[Array], operations: Iterable[tf.Operation]
) -> bool:
    """Whether they differ only by the rounding of the `operations` that computed them."""
    types = {tensor.dtype for op in operations for tensor in op.outputs}
    tolerance = _HALF_PRECISION_TOLERANCE if types & {tf.float16, tf.bfloat16} else TOLERANCE
    return all(
        a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a)
        for a, b in zip(first, second, strict=True)
    )
