"""Which batches can share a trace."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import tensorflow as tf

from oomguard._types import AnyTensor, Nest

TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


@dataclass(frozen=True, eq=False)
class Signature:
    """The batches that one trace serves: a batch's structure, with specs for its tensors."""

    structure: Nest

    @property
    def specs(self) -> list[tf.TypeSpec]:
        return [leaf for leaf in tf.nest.flatten(self.structure) if isinstance(leaf, tf.TypeSpec)]

    @cached_property
    def has_any_size(self) -> bool:
        return all(spec.shape[0] is None for spec in self.specs if spec.shape.rank)

    def nest(self, tensors: Sequence[AnyTensor]) -> Nest:
        remaining = iter(tensors)
        return tf.nest.map_structure(
            lambda leaf: next(remaining) if isinstance(leaf, tf.TypeSpec) else leaf, self.structure
        )

    def admits(self, other: "Signature") -> bool:
        pairs = zip(self.specs, other.specs, strict=False)
        return self._matches(other) and all(theirs.is_subtype_of(ours) for ours, theirs in pairs)

    def widened(self, other: "Signature") -> "Signature | None":
        """Returns the narrowest signature that admits both, if only their dimensions differ."""
        if not self._matches(other):
            return None
        pairs = zip(self.specs, other.specs, strict=True)
        specs = [ours.most_specific_common_supertype([theirs]) for ours, theirs in pairs]
        if any(spec is None or spec.shape.rank is None for spec in specs):
            return None
        return Signature(self.nest(specs))

    def with_any_length(self, element_spec: Nest) -> "Signature | None":
        """Leaves open the length of each matrix of integers, where `element_spec` does so too.

        Token ids are padded to each batch's longest text, so a trace of one length serves once.
        """
        declared = [it for it in tf.nest.flatten(element_spec) if it is not None]
        if len(declared) != len(self.specs):
            return None
        specs = list(map(_with_any_length, self.specs, declared))
        return None if specs == self.specs else Signature(self.nest(specs))

    def _matches(self, other: "Signature") -> bool:
        return constants_of(self.structure) == constants_of(other.structure)


def is_any_size(element_spec: Nest) -> bool:
    """Whether a source that declares `element_spec` leaves the size of its batches open."""
    specs = tf.nest.flatten(element_spec, expand_composites=True)
    return any(
        isinstance(it, tf.TensorSpec) and it.shape.rank and it.shape[0] is None for it in specs
    )


def _with_any_length(spec: tf.TypeSpec, declared: tf.TypeSpec) -> tf.TypeSpec:
    if not all(isinstance(it, tf.TensorSpec) and it.shape.rank == 2 for it in (spec, declared)):
        return spec
    # Keras 2 leaves every axis of a generator's arrays open, even for a single column of labels.
    varies = spec.dtype.is_integer and spec.shape[1] > 1 and declared.shape[1] is None
    return tf.TensorSpec([None, None], spec.dtype) if varies else spec


def constants_of(data: Nest) -> Hashable:
    """Returns a key for all that a trace of `data` depends on, but for its tensors' shapes."""

    def key(leaf: AnyTensor) -> object:
        if isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable):
            leaf = leaf.values[0]
        if isinstance(leaf, (*TENSORS, tf.TypeSpec)):
            return leaf.dtype
        try:
            hash(leaf)
        except TypeError:  # It can change, as a variable does, so its value says nothing.
            return _Identity(leaf)
        return type(leaf), leaf

    return repr(tf.nest.map_structure(lambda _: 0, data)), *map(key, tf.nest.flatten(data))


@dataclass(frozen=True, eq=False)
class _Identity:
    """Keeps its object alive, so that no other can take its id."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def spec_of(tensor: AnyTensor, any_size: bool) -> tf.TypeSpec:
    shape = tensor.shape.as_list()
    if any_size and shape:
        shape[0] = None
    if isinstance(tensor, tf.RaggedTensor):
        splits = tensor.row_splits.dtype
        return tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank, splits)
    if isinstance(tensor, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, tensor.dtype)
    return tf.TensorSpec(shape, tensor.dtype)
