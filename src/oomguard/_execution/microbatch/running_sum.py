"""A total that micro-batches add to in place, so that one copy of the gradients is enough."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.host import host_tensor
from oomguard._compat.tensorflow.variables import local_variable, restore_value
from oomguard._types import Array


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


class HostSum:
    """The same in host memory, for parts that are added eagerly. `dtype` is that of the result."""

    def __init__(self, dtype: tf.DType) -> None:
        self._dtype = np.dtype(tf.as_dtype(dtype).as_numpy_dtype)
        self._total: Array | None = None

    def add(self, value: tf.Tensor) -> None:
        if self._total is None:
            self._total = np.array(value, np.float32 if self._dtype.itemsize < 4 else self._dtype)
        else:
            self._total += np.asarray(value)

    def take(self) -> tf.Tensor:
        total, self._total = self._total, None
        assert total is not None, "A batch has at least one micro-batch."
        return host_tensor([total.astype(self._dtype, copy=False)])

    def release(self) -> None:
        self._total = None
