"""Finding where a graph's loss adds up its samples.

A loss is some function of a few sums over the batch: of errors, of weights, of ones. Each sum is
the total of its micro-batches' sums. Fed those totals, the graph's own backward pass gives each
micro-batch its exact part of the gradient, whatever the function: a mean, a ratio or a root.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import tensorflow as tf

from oomguard._compat.tensorflow.estimator import runs_unconditionally
from oomguard._graph.walk import VARIABLES, ancestors, consumers
from oomguard._ir.walk import reach

_SUMS = ("Sum", "Mean", "L2Loss")
_SHAPE_ONLY = ("Shape", "ShapeN", "Size", "OnesLike", "ZerosLike")
_DIVISIONS = ("RealDiv", "DivNoNan", "Div")


class OpaqueLossError(Exception):
    """The loss combines its samples in some other way. Says where, as a clause."""


@dataclass(frozen=True)
class Reduction:
    """An operation whose value for a batch follows from its values for the micro-batches.

    Attributes:
        is_mean: Whether the micro-batches are averaged, by their number of values, and not added.
    """

    op: tf.Operation
    is_mean: bool

    def measures(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a micro-batch's value and count, in tensors that ignore feeds of the original."""
        op, values = self.op, self.op.inputs[0]
        if op.type == "Cast":
            return tf.cast(values, op.outputs[0].dtype), tf.constant(1)
        if op.type == "L2Loss":
            return tf.nn.l2_loss(values), tf.size(values)
        reduce = tf.reduce_sum if op.type == "Sum" else tf.reduce_mean
        return reduce(values, op.inputs[1], op.get_attr("keep_dims")), tf.size(values)


def find_reductions(
    losses: Sequence[tf.Tensor], inputs: Collection[tf.Operation], fixed_size: int | None
) -> tuple[list[Reduction], list[tf.Operation]]:
    """Returns the reductions of `losses` over the samples, and the ops that mix samples.

    Mixing ops, such as BatchNorm's mean, pass gradients between samples. They cannot be fed a
    total, so each micro-batch computes its own.
    """
    upstream = ancestors(losses, inputs)
    per_sample = reach(
        upstream & set(inputs),
        lambda op: [
            later
            for later in consumers(op)
            if later in upstream and not _reduces(later, fixed_size) and not _is_width(later)
        ],
    )
    for loss in losses:
        if loss.op in per_sample:
            raise OpaqueLossError(f"`{loss.op.name}` is not made of sums or means over the samples")

    found = {later for op in per_sample for later in consumers(op) if later in upstream}
    found = {op for op in found - per_sample if not _is_width(op)}
    inner = found & ancestors(per_sample, inputs)
    mixing = {op for op in inner if _depends_on_weights(op, inputs)}
    reductions = [
        Reduction(op, op.type == "Mean" or _is_divided_by(op, inputs, fixed_size))
        for op in sorted(found - mixing, key=lambda op: op.name)
    ]
    return reductions, sorted(mixing, key=lambda op: op.name)


def _reduces(op: tf.Operation, fixed_size: int | None) -> bool:
    if op.type not in (*_SUMS, "Cast") or not runs_unconditionally(op):
        return False
    values, result = op.inputs[0], op.outputs[0]
    if not (result.dtype.is_floating and op.graph.is_feedable(result)):
        return False
    if op.type == "Cast":
        return result.shape.rank == 0 and _counts(values.op)
    # With a dynamic batch size, a fully defined shape has no batch axis.
    if values.shape.rank == 0 or (values.shape.is_fully_defined() and not fixed_size):
        return False
    if result.shape.rank == 0:
        return True
    axes = tf.get_static_value(op.inputs[1])
    return not fixed_size and result.shape.is_fully_defined() and axes is not None and 0 in axes


def _counts(op: tf.Operation) -> bool:
    """Whether `op` is an integer count, such as the batch size, that sums over micro-batches."""
    if op.type in ("Cast", "Identity"):
        return _counts(op.inputs[0].op)
    if op.type == "Mul":
        factors = [tensor.op for tensor in op.inputs]
        return [_counts(x) for x in factors if x.type != "Const" and not _dimension(x)] == [True]
    if op.type == "Prod":
        return op.inputs[0].op.type == "Shape"
    is_total = op.type == "Sum" and op.inputs[0].shape.rank != 0 and op.outputs[0].dtype.is_integer
    return is_total or op.type == "Size" or _dimension(op) == 0


def _is_width(op: tf.Operation) -> bool:
    """Whether `op` is a dimension, such as a sequence's length, that micro-batches share."""
    return op.type == "Cast" and bool(_dimension(op.inputs[0].op))


def _dimension(op: tf.Operation) -> int | None:
    """For `tf.shape(x)[i]`, returns `i`."""
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape" or op.outputs[0].shape.rank:
        return None
    index = tf.get_static_value(op.inputs[1])
    return None if index is None else int(index[0])


def _depends_on_weights(reduction: tf.Operation, inputs: Collection[tf.Operation]) -> bool:
    def differentiable_inputs(op: tf.Operation) -> list[tf.Operation]:
        if op in inputs or op.type in _SHAPE_ONLY:
            return []
        return [x.op for x in op.inputs if not (x.dtype.is_integer or x.dtype.is_bool)]

    return any(op.type in VARIABLES for op in reach([reduction], differentiable_inputs))


def _is_divided_by(
    op: tf.Operation, inputs: Collection[tf.Operation], fixed_size: int | None
) -> bool:
    """Whether the sum `op` is really a mean: a fixed-size graph divides it by a constant count."""
    if not fixed_size:
        return False
    for later in consumers(op):
        if later.type in ("Sum", "Identity") and _is_divided_by(later, inputs, fixed_size):
            return True
        if later.type in _DIVISIONS and _is_fixed_count(later.inputs[1], inputs, fixed_size):
            return True
    return False


def _is_fixed_count(divisor: tf.Tensor, inputs: Collection[tf.Operation], size: int) -> bool:
    if (value := tf.get_static_value(divisor)) is not None:
        return bool(value.size == 1 and value % size == 0)
    # `tf.losses` counts by adding up a constant that is shaped like the batch.
    sources = ancestors([divisor], inputs)
    return sources.isdisjoint(inputs) and any(
        op.type == "Sum" and op.inputs[0].shape.rank and op.inputs[0].shape[0] == size
        for op in sources
    )
