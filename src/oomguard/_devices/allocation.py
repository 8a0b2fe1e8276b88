"""Taking memory from TensorFlow's allocator for its own sake, with no use for the values."""

from typing import Any

_LONGEST_ROW = 2**32  # In bytes. `Empty` takes each dimension as an int32.


def take(size: int) -> Any:
    """Allocates `size` bytes on the current device, without touching them."""
    import tensorflow as tf  # Not earlier, so that `configure` can run before TensorFlow loads.

    rows = size // _LONGEST_ROW + 1
    return tf.raw_ops.Empty(shape=[rows, size // 4 // rows], dtype=tf.float32)
