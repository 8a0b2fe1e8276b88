"""A first look at `fit`'s data, for a builder that needs its shape, without consuming any."""

import itertools
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.host import host_tensor
from oomguard._types import Nest

_ROWS = 2


@dataclass(frozen=True)
class Sample:
    """The first rows of the data.

    Attributes:
        batch: Tensors, as a step would get them.
        inputs: `tf.TensorSpec`s nested like `x`. A dimension that may vary is None.
    """

    batch: tuple[Any, ...]
    inputs: Nest


def peek(arguments: dict[str, Any]) -> tuple[Sample, dict[str, Any]]:
    """Returns a sample, and the arguments to use from now on."""
    x = arguments.get("x")
    if x is None:
        raise TypeError("A builder is called with the shape of `x`. Received no `x`.")
    if isinstance(x, tf.data.Dataset):
        first, specs = next(iter(x.take(1))), x.element_spec
        inputs = specs[0] if isinstance(specs, tuple) else specs
        return Sample(first if isinstance(first, tuple) else (first,), _unsized(inputs)), arguments

    if isinstance(x, types.GeneratorType):
        first = next(x)
        arguments = {**arguments, "x": (batch for batch in itertools.chain([first], x))}
    elif hasattr(x, "on_epoch_end"):
        first = x[0]
    else:
        parts = (x, arguments.get("y"), arguments.get("sample_weight"))
        first = tuple(part for part in parts if part is not None)
    batch = tf.nest.map_structure(_rows, first if isinstance(first, tuple) else (first,))
    return Sample(batch, _unsized(batch[0])), arguments


def _rows(array: Any) -> Any:
    if isinstance(array, tf.RaggedTensor | tf.SparseTensor):
        return array
    rows = np.asarray(array[:_ROWS].toarray() if hasattr(array, "toarray") else array[:_ROWS])
    return host_tensor([rows], np.float32 if rows.dtype.kind == "f" else None)


def _unsized(inputs: Nest) -> Any:
    return tf.nest.map_structure(lambda i: tf.TensorSpec([None, *i.shape[1:]], i.dtype), inputs)
