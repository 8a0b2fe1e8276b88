"""A total that micro-batches add to in place, so that one copy of the gradients is enough."""

from collections.abc import Sequence

import tensorflow as tf

from oomguard._compat.tensorflow.variables import local_variable, restore_value


class RunningSum:
    """Holds no memory between `take` and the next `begin`."""

    def __init__(self, shape: Sequence[int], dtype: tf.DType, device: str) -> None:
        self._shape, self.dtype = tf.TensorShape(shape), tf.as_dtype(dtype)
        with tf.init_scope(), tf.device(device):
            self._empty = tf.zeros([0], dtype)
            self._total = local_variable(self._empty)

    def begin(self) -> None:
        # A shape that is known only at run time keeps the zeros from becoming a stored constant.
        shape = tf.constant(self._shape.as_list(), tf.int32) + tf.size(self._total)
        restore_value(self._total, tf.zeros(shape, self.dtype))

    def add(self, value: tf.Tensor) -> None:
        self._total.assign_add(tf.cast(value, self.dtype), read_value=False)

    def take(self) -> tf.Tensor:
        # Grappler would take the variable's first shape, which is empty, for this one's.
        total = tf.reshape(self._total.read_value(), self._shape)
        self.release()
        return total

    def release(self) -> None:
        restore_value(self._total, self._empty)
