"""The shapes of a batch, found without consuming any of the data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from oomguard._compat.keras.sizing import is_keras_object
from oomguard._compat.tensorflow import pipelines
from oomguard._footprint.dry_run import random_state_kept
from oomguard._types import Nest


class BatchSpecs(NamedTuple):
    """`specs` is `(x,)`, `(x, y)` or `(x, y, weights)`, or empty if the data does not tell.

    `size` is the batch size of data that comes in batches.
    """

    specs: tuple[Nest, ...]
    size: int | None = None


def describe(x: Nest, y: Nest, batch_size: int | None) -> BatchSpecs:
    if isinstance(x, tf.data.Dataset):
        return _describe_dataset(x, batch_size)
    if is_keras_object(x) and hasattr(x, "__getitem__"):  # A `Sequence` or a `PyDataset`
        with random_state_kept(x):
            return _describe_batch(x[0])
    if isinstance(x, tf.data.Iterator):
        return BatchSpecs(_as_tuple(x.element_spec))
    if x is None or isinstance(x, Iterator):  # Looking into a generator would use up a batch.
        return BatchSpecs(())
    return BatchSpecs((_specs(x),) if y is None else (_specs(x), _specs(y)))


def _describe_dataset(dataset: tf.data.Dataset, batch_size: int | None) -> BatchSpecs:
    specs = _as_tuple(dataset.element_spec)
    shapes = [spec.shape for spec in tf.nest.flatten(specs) if spec is not None]
    if any(shape.rank == 0 for shape in shapes):
        raise ValueError("`x` should yield batches. Received single samples: call `.batch()`.")
    if all(shape.rank and shape[1:].is_fully_defined() for shape in shapes):
        size = batch_size or shapes[0][0] or pipelines.batch_size_of(dataset)
        if size:
            return BatchSpecs(specs, size)
    try:
        copy = pipelines.independent_copy(dataset)
    except tf.errors.OpError as error:
        raise ValueError(
            "Cannot read a batch of this dataset without consuming it. Pass one batch as `x`."
        ) from error
    with random_state_kept():
        first = next(iter(copy), None)
    if first is None:
        raise ValueError("`x` should have at least one batch. Received an empty dataset.")
    return _describe_batch(first)


def _describe_batch(batch: Nest) -> BatchSpecs:
    specs = tuple(_specs(part) for part in _as_tuple(batch))
    return BatchSpecs(specs, tf.nest.flatten(specs)[0].shape[0])


def _as_tuple(element: Nest) -> tuple[Nest, ...]:
    return element if isinstance(element, tuple) else (element,)


def _specs(data: Nest) -> Nest:
    if isinstance(data, dict):
        return {key: _specs(value) for key, value in data.items()}
    if isinstance(data, list | tuple) and any(_is_structure(item) for item in data[:1]):
        return (list if isinstance(data, list) else tuple)(map(_specs, data))
    if data is None or isinstance(data, tf.TypeSpec):
        return data
    if tf.is_tensor(data) and not isinstance(data, tf.Variable):
        return tf.type_spec_from_value(data)
    array = data if hasattr(data, "shape") and hasattr(data, "dtype") else np.asarray(data)
    if not array.shape or 0 in array.shape[1:]:
        raise ValueError(f"Expected arrays with a batch axis, or a dataset. Received: {data!r}")
    kind = array.dtype if isinstance(array.dtype, np.dtype) else None
    if kind is not None and kind.kind in "OSU":
        return tf.TensorSpec(array.shape, tf.string)
    # Keras casts floating-point arrays to its own default before they reach the step.
    return tf.TensorSpec(array.shape, tf.float32 if kind is None or kind.kind == "f" else kind)


def _is_structure(item: object) -> bool:
    return isinstance(item, dict) or bool(getattr(item, "shape", None))
