"""Keeping Keras' input arrays and predictions off the device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._patching import intercepted
from oomguard._types import AnyTensor, Array, Function

# What TensorFlow's kernels expect of a buffer.
_ALIGNMENT = 64


def host_tensor(parts: list[Array], dtype: Any = None) -> tf.Tensor:
    """Joins `parts` into a tensor that takes nothing from a GPU or from a capped CPU allocator."""
    first = parts[0]
    if not (first.ndim and first.size and first.dtype.kind in "iuf"):
        with tf.device("CPU"):
            return tf.constant(np.concatenate(parts) if first.ndim else first)
    dtype = np.dtype(dtype or first.dtype.name)
    shape = (sum(map(len, parts)), *first.shape[1:])
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    joined = np.concatenate(parts, out=memory[start : start + size].view(dtype).reshape(shape))
    # Any other way in copies the buffer into the allocator's pool.
    return tf.experimental.dlpack.from_dlpack(joined.__dlpack__())


@contextmanager
def arrays_on_host(keras: ModuleType) -> Iterator[None]:
    """Stops Keras from copying whole arrays to the device. Its own slicing and shuffling remain."""

    def adopt(array: Any) -> Any:
        is_table = hasattr(array, "columns") and all(kind.kind == "f" for kind in array.dtypes)
        if is_table:
            array = array.to_numpy()
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf":
            return array
        return host_tensor([array], keras.backend.floatx() if array.dtype.kind == "f" else None)

    def on_host(original: Function, *args: Any, **kwargs: Any) -> Any:
        with tf.device("CPU"):
            return original(*args, **kwargs)

    def construct(original: Function, adapter: Any, x: Any, y: Any = None, **kw: Any) -> Any:
        return on_host(original, adapter, *tf.nest.map_structure(adopt, (x, y)), **kw)

    if hasattr(keras, "ops"):
        adapter = import_module("keras.src.trainers.data_adapters").ArrayDataAdapter
        builds_dataset = intercepted(adapter, "get_tf_dataset", on_host)
    else:
        adapters = import_module(f"{keras.__name__}.src.engine.data_adapter")
        adapter = adapters.TensorLikeDataAdapter
        builds_dataset = intercepted(adapters, "get_data_handler", on_host)
    with intercepted(adapter, "__init__", construct), builds_dataset:
        yield


@contextmanager
def predictions_on_host(keras: ModuleType) -> Iterator[None]:
    """Makes `predict` join its batches' outputs in host memory."""

    def join(original: Function, tensors: list[AnyTensor]) -> Any:
        dense = all(isinstance(tensor, tf.Tensor) and tensor.shape.rank for tensor in tensors)
        if dense and len({tuple(tensor.shape[1:]) for tensor in tensors}) == 1:
            return host_tensor([np.asarray(tensor) for tensor in tensors])
        with tf.device("CPU"):
            return original(tensors)

    home = "backend.tensorflow.trainer" if hasattr(keras, "ops") else "engine.training"
    with intercepted(
        import_module(f"{keras.__name__}.src.{home}"), "potentially_ragged_concat", join
    ):
        yield
