"""One batch, of any structure, and the pieces that it can be cut into."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from oomguard._execution.signature import TENSORS, Signature, spec_of
from oomguard._planning.sizes import even_bounds


class Batch:
    """Dense, ragged and sparse tensors, nested in any way and mixed with Python constants."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self._leaves = tf.nest.flatten(data)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, TENSORS)]
        self.components = self.tensors
        if not all(isinstance(tensor, tf.Tensor) for tensor in self.tensors):
            self.components = tf.nest.flatten(self.tensors, expand_composites=True)
        self.shapes = tuple(tuple(component.shape) for component in self.components)
        if not self.is_dense:
            self.shapes += tuple(tuple(tensor.shape) for tensor in self.tensors)

    @cached_property
    def _lengths(self) -> list[int]:
        return [length for length in map(_length, self.tensors) if length is not None]

    @property
    def size(self) -> int:
        return self._lengths[0] if self._lengths else 0

    @property
    def unsplittable(self) -> str | None:
        """Why the batch cannot be cut, if it cannot."""
        lengths = sorted(set(self._lengths))
        if len(lengths) > 1:
            return f"its tensors have different first dimensions, {lengths}, so no row is a sample"
        return None

    @property
    def is_dense(self) -> bool:
        return self.components is self.tensors

    @property
    def bytes(self) -> int:
        return sum(part.shape.num_elements() * part.dtype.size for part in self.components)

    def shapes_at(self, size: int) -> list[tuple[int, ...]]:
        """Returns the shapes of the components of a typical piece of `size` samples."""
        shapes = []
        for tensor in self.tensors:
            parts = [tuple(part.shape) for part in tf.nest.flatten(tensor, expand_composites=True)]
            fixed = [parts.pop()] if isinstance(tensor, tf.SparseTensor) else []
            for shape in parts:
                rows = [math.ceil(length * size / max(self.size, 1)) for length in shape[:1]]
                shapes.append((*rows, *shape[1:]))
            shapes += fixed
        return shapes

    def pieces(self, count: int) -> Iterator["Batch"]:
        return (self.slice(*bounds) for bounds in even_bounds(self.size, count))

    def slice(self, start: int, stop: int) -> "Batch":
        if (start, stop) == (0, self.size):
            return self
        return Batch(self.nest([_slice(tensor, start, stop) for tensor in self.tensors]))

    def nest(self, tensors: Sequence[Any]) -> Any:
        """Returns the batch's structure with `tensors` in place of its own."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, TENSORS) else leaf for leaf in self._leaves]
        return tf.nest.pack_sequence_as(self.data, leaves)

    def signature(self, *, any_size: bool) -> Signature:
        specs = [spec_of(tensor, any_size) for tensor in self.tensors]
        return Signature(self.nest(specs))


def _length(tensor: Any) -> int | None:
    return tensor.shape[0] if tensor.shape.rank else None


def _slice(tensor: Any, start: int, stop: int) -> Any:
    if not tensor.shape.rank:
        return tensor
    # Cut where the batch lies, so that only the piece travels to the device.
    with tf.device(tf.nest.flatten(tensor, expand_composites=True)[0].device):
        if isinstance(tensor, tf.SparseTensor):
            rest = tensor.shape.as_list()[1:]
            return tf.sparse.slice(tensor, [start] + [0] * len(rest), [stop - start, *rest])
        return tensor[start:stop]
