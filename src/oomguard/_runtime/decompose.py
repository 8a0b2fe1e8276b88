"""Writing an operation in simpler ones, which can run in chunks along an axis where it cannot.

A triangular mask becomes a comparison of positions. A softmax becomes two reductions and a map, so
that a loop can cross its axis.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from oomguard._ir.program import Builder, Node, Program, Value, rewrite
from oomguard._ops.factors import Call
from oomguard._ops.reductions import product_terms
from oomguard._runtime.read import read_function


class _Decomposition(NamedTuple):
    """`trace` takes the node, and then its operands."""

    trace: Callable[..., Sequence[tf.Tensor]]
    applies: Callable[[Call], bool] = lambda _call: True


def can_decompose(call: Call) -> bool:
    """Whether `decompose` can replace this node. It may raise `UnknownError`."""
    return call.node.op in _DECOMPOSITIONS and _DECOMPOSITIONS[call.node.op].applies(call)


def transposes_within(node: Node) -> bool:
    """Whether it is an `Einsum` that copies a tensor to reorder its axes.

    In a loop, it would do that to the same keys for each chunk. Decomposed, it does so only once.
    """
    terms = product_terms(node) if node.op == "Einsum" else []
    are_permutations = all(sorted(old) == sorted(set(new) - {"."}) for old, new in terms)
    return are_permutations and any(old != new for old, new in terms)


def decompose(program: Program, nodes: Collection[Node]) -> Program:
    """Returns `program` with simpler nodes in place of `nodes`. It must run in its order."""
    traced: dict[Hashable, Program] = {}

    def add(new: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        def named(new: Builder, inner: Node, inputs: list[Value]) -> Sequence[Value]:
            return new.copy(inner, inputs, name=node.name).outputs

        if node not in nodes:
            return new.copy(node, operands).outputs
        kind = node.signature, *((it.dtype, it.traced_shape) for it in node.inputs)
        traced[kind] = traced.get(kind) or _simpler(node, program.compiled)
        return new.inline(traced[kind], operands, named)

    return rewrite(program, add)


def _simpler(node: Node, compiled: bool) -> Program:
    def trace(*operands: tf.Tensor) -> Sequence[tf.Tensor]:
        return _DECOMPOSITIONS[node.op].trace(node, *operands)

    specs = (tf.TensorSpec(value.traced_shape, value.dtype) for value in node.inputs)
    function = tf.function(trace, autograph=False).get_concrete_function(*specs)
    return read_function(function.graph, compiled=compiled)


def _product(node: Node, *operands: tf.Tensor) -> Sequence[tf.Tensor]:
    def reordered(tensor: tf.Tensor, old: str, new: str) -> tf.Tensor:
        return tensor if old == new else tf.transpose(tensor, list(map(old.index, new)))

    left, right, result = product_terms(node)
    factors = reordered(operands[0], *left), reordered(operands[1], *right)
    return [reordered(tf.einsum(f"{left[1]},{right[1]}->{result[1]}", *factors), *result[::-1])]


def _band(_node: Node, x: tf.Tensor, lower: tf.Tensor, upper: tf.Tensor) -> Sequence[tf.Tensor]:
    shape = tf.shape(x, lower.dtype)
    rows, columns = tf.range(shape[-2])[:, None], tf.range(shape[-1])
    first = rows - tf.where(lower < 0, shape[-2], lower)
    last = rows + tf.where(upper < 0, shape[-1], upper)
    return [tf.where((first <= columns) & (columns <= last), x, tf.zeros([], x.dtype))]


def _count(node: Node, x: tf.Tensor, axis: tf.Tensor) -> Sequence[tf.Tensor]:
    """Traces the running sum of a tensor whose elements are all equal."""
    is_summed = tf.equal(tf.range(tf.rank(x)), tf.cast(axis, tf.int32) % tf.rank(x))
    ones = tf.ones(tf.where(is_summed, tf.shape(x), 1), x.dtype)
    return [x * tf.cumsum(ones, axis, node.attributes["exclusive"], node.attributes["reverse"])]


def _is_filled(call: Call) -> bool:
    source = call.tensors[0].producer
    return source is not None and source.op in ("Fill", "OnesLike")


def _with_diagonal(matrix: tf.Tensor, diagonal: tf.Tensor) -> Sequence[tf.Tensor]:
    return [tf.where(_identity(diagonal), diagonal[..., None], matrix)]


def _diagonal(_node: Node, matrix: tf.Tensor, *_others: tf.Tensor) -> Sequence[tf.Tensor]:
    return [tf.reduce_sum(tf.where(_identity(matrix), matrix, tf.zeros([], matrix.dtype)), -1)]


def _identity(like: tf.Tensor) -> tf.Tensor:
    positions = tf.range(tf.shape(like)[-1])
    return tf.equal(positions[:, None], positions)


def _is_main_diagonal(matrix: int, offset: int) -> Callable[[Call], bool]:
    """Returns the test for a square in slot `matrix`, and a zero in slot `offset`."""
    return lambda call: len(set(call.shape(matrix)[-2:])) == 1 and call.constant(offset) == [0]


def _log_softmax(logits: tf.Tensor) -> tf.Tensor:
    """Traces it in at least 32 bits."""
    logits = logits if logits.dtype.size >= 4 else tf.cast(logits, tf.float32)
    shifted = logits - tf.reduce_max(logits, -1, keepdims=True)
    return shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, keepdims=True))


def _cross_entropy(_node: Node, logits: tf.Tensor, labels: tf.Tensor) -> Sequence[tf.Tensor]:
    """Traces the loss and its gradient. An index out of range gives NaN, as on a GPU."""
    logs = _log_softmax(logits)
    if labels.dtype.is_integer:
        classes = tf.shape(logits, labels.dtype)[-1]
        is_label = tf.equal(labels[:, None], tf.range(classes))
        is_valid = (labels >= 0) & (labels < classes)
        logs += tf.cast(tf.where(is_valid, 0.0, float("nan")), logs.dtype)[:, None]
        weights = tf.cast(is_label, logs.dtype)
        terms = tf.where(is_label | ~is_valid[:, None], logs, tf.zeros([], logs.dtype))
    else:
        weights = tf.cast(labels, logs.dtype)
        terms = weights * logs
    results = -tf.reduce_sum(terms, -1), tf.exp(logs) - weights
    return [tf.cast(result, logits.dtype) for result in results]


_DECOMPOSITIONS = {
    "Cumsum": _Decomposition(_count, _is_filled),
    "Einsum": _Decomposition(_product, lambda call: transposes_within(call.node)),
    "LogSoftmax": _Decomposition(lambda _node, x: [tf.cast(_log_softmax(x), x.dtype)]),
    "MatrixBandPart": _Decomposition(_band),
    "MatrixDiagPartV3": _Decomposition(_diagonal, _is_main_diagonal(0, 1)),
    "MatrixDiagV3": _Decomposition(
        lambda _node, diagonal, *others: _with_diagonal(others[-1], diagonal),
        lambda call: _is_main_diagonal(-1, 1)(call) and call.shape(0)[-1] == call.shape(-1)[-1],
    ),
    "MatrixSetDiagV3": _Decomposition(
        lambda _node, matrix, diagonal, _k: _with_diagonal(matrix, diagonal),
        _is_main_diagonal(0, 2),
    ),
    "Softmax": _Decomposition(lambda _node, x: [tf.cast(tf.exp(_log_softmax(x)), x.dtype)]),
    "SoftmaxCrossEntropyWithLogits": _Decomposition(_cross_entropy),
    "SparseSoftmaxCrossEntropyWithLogits": _Decomposition(_cross_entropy),
}
