"""Constant folding in NumPy, for the arithmetic that graphs do on shapes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oomguard._ir.program import Node
from oomguard._ir.slices import sliced_axes
from oomguard._types import Array, Function

LARGEST = 64
"""A tensor with more elements than this is data, not a shape."""


def fold(node: Node, values: Sequence[Array]) -> list[Array] | None:
    """Returns the node's results, or None if they are large or it is not shape arithmetic."""
    try:
        with np.errstate(all="ignore"):
            if node.op in _PLAIN:
                results = _PLAIN[node.op](*values)
            elif node.op in _WITH_ATTRIBUTES:
                results = _WITH_ATTRIBUTES[node.op](node.attributes, *values)
            else:
                return None
    except (ValueError, IndexError, TypeError):  # In a branch that these shapes do not take.
        return None
    if results is None:
        return None
    results = results if isinstance(results, list) else [results]
    return [
        np.asarray(result).astype(tensor.dtype.numpy)
        for result, tensor in zip(results, node.outputs, strict=True)
    ]


def _strided_slice(masks: Mapping[str, Any], value: Array, *bounds: Array) -> Array:
    index: list[Any] = []
    for axis in sliced_axes(masks, len(bounds[0]), value.ndim):
        if axis.entry is None or axis.source is None:
            index.append(slice(None) if axis.entry is None else np.newaxis)
            continue
        begin, end, stride = (it[axis.entry] for it in bounds)
        part = slice(begin if axis.has_begin else None, end if axis.has_end else None, stride)
        index.append(begin if axis.target is None else part)
    return value[tuple(index)]


def _slice(value: Array, begins: Array, sizes: Array) -> Array:
    bounds = zip(begins, sizes, strict=True)
    return value[tuple(slice(begin, None if size < 0 else begin + size) for begin, size in bounds)]


def _broadcast_axes(first: Array, second: Array) -> list[list[int]]:
    rank = max(len(first), len(second))
    padded = ([1] * (rank - len(shape)) + list(shape) for shape in (first, second))
    return [[axis for axis, size in enumerate(shape) if size == 1] for shape in padded]


def _stitch(*values: Array) -> Array:
    half = len(values) // 2
    indices = np.concatenate([index.ravel() for index in values[:half]])
    result = np.zeros(indices.max(initial=-1) + 1, values[half].dtype)
    result[indices] = np.concatenate([data.ravel() for data in values[half:]])
    return result


def _difference(values: Array, unwanted: Array) -> list[Array]:
    kept = np.flatnonzero(~np.isin(values, unwanted))
    return [values[kept], kept]


def _concat_offsets(axis: Array, *shapes: Array) -> list[Array]:
    offsets = np.zeros((len(shapes), len(shapes[0])), int)
    offsets[1:, axis] = np.cumsum([shape[axis] for shape in shapes[:-1]])
    return list(offsets)


def _reduction(function: Function) -> Function:
    return lambda attributes, value, axes: function(
        value, axis=tuple(axes.ravel()), keepdims=attributes["keep_dims"]
    )


_PLAIN: dict[str, Function] = {
    "Abs": np.abs,
    "Add": np.add,
    "AddN": lambda *values: functools.reduce(np.add, values),
    "AddV2": np.add,
    "BroadcastArgs": lambda *shapes: np.array(np.broadcast_shapes(*map(tuple, shapes))),
    "BroadcastGradientArgs": _broadcast_axes,
    "Cast": lambda value: value,
    "Ceil": np.ceil,
    "ConcatOffset": _concat_offsets,
    "ConcatV2": lambda *values: np.concatenate(values[:-1], int(values[-1])),
    "DynamicStitch": _stitch,
    "Equal": np.equal,
    "ExpandDims": lambda value, axis: np.expand_dims(value, axis.item()),
    "Fill": lambda shape, value: np.full(shape, value) if shape.prod() <= LARGEST else None,
    "Floor": np.floor,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "InvertPermutation": np.argsort,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "ListDiff": _difference,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "OnesLike": np.ones_like,
    "Pow": np.power,
    "Range": lambda *bounds: np.arange(*bounds) if _is_short(*bounds) else None,
    "RealDiv": np.divide,
    "Reshape": np.reshape,
    "ReverseV2": lambda value, axes: np.flip(value, tuple(axes)),
    "Round": np.round,
    "Select": np.where,
    "SelectV2": np.where,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": lambda value, times: np.tile(value, times) if times.prod() <= LARGEST else None,
    "Transpose": np.transpose,
    "ZerosLike": np.zeros_like,
}
_WITH_ATTRIBUTES: dict[str, Function] = {
    "All": _reduction(np.all),
    "Any": _reduction(np.any),
    "GatherV2": lambda attributes, value, indices, axis: (
        None if attributes["batch_dims"] else np.take(value, indices, int(axis))
    ),
    "Max": _reduction(np.max),
    "Min": _reduction(np.min),
    "Pack": lambda attributes, *values: np.stack(values, attributes["axis"]),
    "Prod": _reduction(np.prod),
    "Split": lambda attributes, axis, value: np.split(value, attributes["num_split"], int(axis)),
    "Squeeze": lambda attributes, value: value.squeeze(tuple(attributes["squeeze_dims"]) or None),
    "StridedSlice": _strided_slice,
    "Sum": _reduction(np.sum),
    "Unpack": lambda attributes, value: list(np.moveaxis(value, attributes["axis"], 0)),
}


def _is_short(start: Array, limit: Array, step: Array) -> bool:
    return bool(abs(limit - start) <= LARGEST * abs(step))
