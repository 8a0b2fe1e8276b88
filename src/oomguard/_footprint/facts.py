"""What is known about a tensor, and shape rules for the operations that TensorFlow cannot size."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oomguard._footprint import kernels
from oomguard._ir.program import Node, Shape
from oomguard._passes import chunk
from oomguard._types import Array


class Fact(NamedTuple):
    """A tensor's shape; its value if it is small; what it holds if it is a list or an optional."""

    shape: Shape
    value: "Array | None" = None
    element: "Fact | None" = None
    length: int | None = None

    @property
    def known(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def elements(self) -> int:
        """An unknown dimension counts as 1."""
        return math.prod(1 if size is None else size for size in self.shape or ())


UNKNOWN = Fact(None)


def of_value(value: "Array | np.generic | int") -> Fact:
    return Fact(np.shape(value), np.asarray(value))


def _identity(node: Node, first: Fact, *_others: Fact) -> list[Fact]:
    return [first] * len(node.outputs)


def _shapes(node: Node, *tensors: Fact) -> list[Fact]:
    dtype = node.outputs[0].dtype.numpy
    return [of_value(np.array(fact.shape, dtype)) if fact.known else UNKNOWN for fact in tensors]


def _size(node: Node, tensor: Fact) -> list[Fact]:
    dtype = node.outputs[0].dtype.numpy
    return [of_value(np.array(tensor.elements).astype(dtype)) if tensor.known else UNKNOWN]


def _gather(node: Node, _variable: Fact, indices: Fact) -> list[Fact]:
    traced = node.outputs[0].traced_shape
    if indices.shape is None or traced is None:
        return [UNKNOWN]
    return [Fact(indices.shape + traced[len(indices.shape) :])]


def _where(_node: Node, mask: Fact) -> list[Fact]:
    """The number of true elements depends on the data, so assume that all are true."""
    return [Fact((mask.elements, len(mask.shape or ()))) if mask.known else UNKNOWN]


def _unique(node: Node, values: Fact) -> list[Fact]:
    """Assumes that all values differ, up to the number of rows in the embedding they index."""
    tables = [
        read.outputs[0].traced_shape
        for user in node.outputs[0].consumers
        if kernels.SPARSE_ACCESS.match(user.op)
        for read in user.inputs[0].consumers
        if read.op == "ReadVariableOp"
    ]
    most = min([values.elements, *(shape[0] for shape in tables if shape and shape[0])])
    return [Fact((most,)) if values.known else UNKNOWN, Fact(values.shape)]


def _stitch(node: Node, *inputs: Fact) -> list[Fact]:
    traced = node.outputs[0].traced_shape or (None,)
    return [Fact((sum(indices.elements for indices in inputs[: len(inputs) // 2]), *traced[1:]))]


def _cudnn_rnn(node: Node, sequences: Fact, hidden: Fact, cell: Fact, *_others: Fact) -> list[Fact]:
    """The reserve space is taken to hold each gate, and two states, of every step and layer."""
    if not (sequences.known and hidden.known and sequences.shape and hidden.shape):
        return [UNKNOWN] * len(node.outputs)
    directions = 2 if node.attributes["direction"] == b"bidirectional" else 1
    result = Fact((*sequences.shape[:2], (hidden.shape[2] or 0) * directions))
    is_time_major = "time_major" not in node.attributes or node.attributes["time_major"]
    steps = sequences.shape[0 if is_time_major else 1] or 0
    gates = {b"lstm": 4, b"gru": 3}.get(node.attributes["rnn_mode"], 1)
    reserve = (gates + 2) * steps * hidden.elements * node.attributes["is_training"]
    results = [result, Fact(hidden.shape), Fact(cell.shape), Fact((reserve,)), Fact((0,))]
    return results[: len(node.outputs)]


def _described(shape: Fact) -> Fact:
    """The element that a list operation's `element_shape` input describes."""
    if shape.value is None or shape.value.ndim == 0:
        return UNKNOWN
    return Fact(tuple(None if size < 0 else size for size in shape.value.tolist()))


def _count(number: Fact) -> int | None:
    return None if number.value is None or number.value < 0 else int(number.value)


def _element(container: Fact, shape: Fact = UNKNOWN) -> Fact:
    held = container.element or UNKNOWN
    described = _described(shape)
    return described if described.known and not held.known else held


def _list_of(tensor: Fact) -> Fact:
    return Fact((), None, Fact(tensor.shape[1:]), tensor.shape[0]) if tensor.shape else Fact(())


def _stacked(container: Fact, shape: Fact = UNKNOWN) -> Fact:
    element = _element(container, shape).shape
    return UNKNOWN if element is None else Fact((container.length, *element))


def _number(count: int | None) -> Fact:
    return UNKNOWN if count is None else of_value(np.int32(count))


def _element_shape(node: Node, container: Fact) -> list[Fact]:
    return _shapes(node, _element(container))


def _factors(node: Node, sizes: Fact, like: Fact | None = None) -> list[Fact]:
    if sizes.value is None or (like and not like.known):
        return [UNKNOWN] * 2
    size, total = sizes.value[node.attributes["row"]].tolist()
    new, old = (total, size) if node.attributes["to_batch"] else (size, total)
    is_scaled = chunk.scaled_entries(node, like and like.shape)
    return [of_value(np.where(is_scaled, factor, 1)) for factor in (new, max(old, 1))]


def _scale(node: Node, shape: Fact, times: Fact, over: Fact) -> list[Fact]:
    if shape.value is None or times.value is None or over.value is None:
        return [Fact(shape.shape)]
    scaled = shape.value * times.value // over.value
    scaled = np.maximum(scaled, -1) if node.attributes["to_batch"] else scaled
    return [of_value(scaled.astype(shape.value.dtype))]


def _squeezed(node: Node, tensor: Fact) -> list[Fact]:
    axes, shape = node.attributes["axes"], tensor.shape or ()
    kept = (size for axis, size in enumerate(shape) if not {axis, axis - len(shape)} & set(axes))
    return [Fact(tuple(kept)) if shape else UNKNOWN]


def _most_known(facts: Sequence[Fact]) -> Fact:
    return max(facts, key=lambda fact: (fact.known, fact.elements, _element(fact).known))


def either(facts: Sequence[Fact]) -> Fact:
    """What to assume of a tensor that could be any of `facts`: the largest."""
    chosen = _most_known(facts)
    agreed = all(np.array_equal(np.asarray(it.value), np.asarray(chosen.value)) for it in facts)
    return chosen if agreed else chosen._replace(value=None)


# Each takes the node and the facts of its inputs, and returns those of its results.
RULES: dict[str, Any] = {
    **dict.fromkeys(kernels.IDENTITIES, _identity),
    **dict.fromkeys(kernels.CUDNN_RNNS, _cudnn_rnn),
    chunk.FACTORS: _factors,
    chunk.RANDOM_PART: lambda _node, shape, *_others: [_described(shape)],
    chunk.SCALE: _scale,
    chunk.SHARE: lambda _node, mean, _sizes: [Fact(mean.shape)],
    chunk.SQUEEZE_AXES: _squeezed,
    "Exit": lambda _node, last_turn: [last_turn._replace(value=None)],
    "Merge": lambda _node, *inputs: [either(inputs), Fact(())],
    "Shape": _shapes,
    "ShapeN": _shapes,
    "Size": _size,
    "Rank": lambda _node, tensor: [_number(None if tensor.shape is None else len(tensor.shape))],
    "ResourceGather": _gather,
    "Where": _where,
    "Unique": _unique,
    "DynamicStitch": _stitch,
    "OptionalFromValue": lambda _node, value, *_others: [Fact((), None, value)],
    "OptionalGetValue": lambda node, optional: [_element(optional)] * len(node.outputs),
    "EmptyTensorList": lambda _node, shape, _limit: [Fact((), None, _described(shape))],
    "TensorListReserve": lambda _node, shape, count: [
        Fact((), None, _described(shape), _count(count))
    ],
    "TensorListFromTensor": lambda _node, tensor, _shape: [_list_of(tensor)],
    "TensorListPushBack": lambda _node, items, item: [items._replace(element=item)],
    "TensorListSetItem": lambda _node, items, _index, item: [items._replace(element=item)],
    "TensorListGetItem": lambda _node, items, _index, shape: [_element(items, shape)],
    "TensorListPopBack": lambda _node, items, shape: [items, _element(items, shape)],
    "TensorListStack": lambda _node, items, shape: [_stacked(items, shape)],
    "TensorListLength": lambda _node, items: [_number(items.length)],
    "TensorListElementShape": _element_shape,
}
