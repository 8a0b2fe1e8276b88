"""Joining the micro-batches' sparse gradients into the rows that the whole batch would give.

Rows with the same index are not interchangeable with their sum: clipping, and Keras 3's
optimizers, square each row as it comes.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf


def join_slices(parts: Sequence[tf.IndexedSlices], *, shared: bool) -> tf.IndexedSlices:
    """Joins one gradient.

    Args:
        shared: Whether samples share their lookups, as of positions or of `tf.unique` ids.
            Otherwise each sample brings rows of its own.
    """
    first = parts[0].indices
    if shared and all(np.array_equal(part.indices, first) for part in parts):
        return tf.IndexedSlices(tf.add_n([part.values for part in parts]), first)
    values = tf.concat([part.values for part in parts], axis=0)
    indices = tf.concat([part.indices for part in parts], axis=0)
    if shared:
        indices, rows = tf.unique(indices)
        values = tf.math.unsorted_segment_sum(values, rows, len(indices))
    return tf.IndexedSlices(values, indices)
