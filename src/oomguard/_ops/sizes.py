"""Operations that read shapes, and the arithmetic that graphs do only on shapes."""

import numpy as np

from oomguard._ir.program import Node
from oomguard._ops.facts import LARGEST_VALUE, UNKNOWN, Fact, of_count, of_value
from oomguard._ops.rule import Lengths, OpRule, each, instant, plain
from oomguard._types import Array


def shapes_of(node: Node, *tensors: Fact) -> list[Fact]:
    dtype = node.outputs[0].dtype.numpy
    return [of_value(np.array(fact.shape, dtype)) if fact.known else UNKNOWN for fact in tensors]


def _size(node: Node, tensor: Fact) -> list[Fact]:
    dtype = node.outputs[0].dtype.numpy
    return [of_value(np.array(tensor.elements).astype(dtype)) if tensor.known else UNKNOWN]


def _broadcast_axes(first: Array, second: Array) -> list[list[int]]:
    if np.array_equal(first, second):
        return [[], []]
    rank = max(len(first), len(second))
    padded = ([1] * (rank - len(shape)) + list(shape) for shape in (first, second))
    return [[axis for axis, size in enumerate(shape) if size == 1] for shape in padded]


def _difference(values: Array, unwanted: Array) -> list[Array]:
    kept = np.flatnonzero(~np.isin(values, unwanted))
    return [values[kept], kept]


def _concat_offsets(axis: Array, *shapes: Array) -> list[Array]:
    offsets = np.zeros((len(shapes), len(shapes[0])), int)
    offsets[1:, axis] = np.cumsum([shape[axis] for shape in shapes[:-1]])
    return list(offsets)


def _range(*bounds: Array) -> "Array | None":
    start, limit, step = (bound.item() for bound in bounds)
    return (
        np.arange(start, limit, step) if abs(limit - start) <= LARGEST_VALUE * abs(step) else None
    )


_READER = OpRule(lengths=Lengths.POLYNOMIAL, reads_values=False, returns_shapes=True, cost=instant)

RULES = {
    **each("Shape ShapeN", _READER.but(shape=shapes_of)),
    "BroadcastArgs": OpRule(
        fold=plain(lambda *shapes: np.array(np.broadcast_shapes(*map(tuple, shapes))))
    ),
    "BroadcastGradientArgs": OpRule(fold=plain(_broadcast_axes), lengths=Lengths.POLYNOMIAL),
    "ConcatOffset": OpRule(fold=plain(_concat_offsets), lengths=Lengths.POLYNOMIAL),
    "InvertPermutation": OpRule(fold=plain(np.argsort)),
    "ListDiff": OpRule(fold=plain(_difference)),
    "Range": OpRule(fold=plain(_range)),
    "Rank": _READER.but(
        shape=lambda _node, it: [of_count(None if it.shape is None else len(it.shape))]
    ),
    "Size": _READER.but(shape=_size),
}
