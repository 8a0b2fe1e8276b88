"""Tracing the nodes that passes add. Each function takes the node, and then its operands."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.variables import (
    BareVariable,
    restore_value,
    temporary_variable,
)
from oomguard._ir.program import Node, Value
from oomguard._passes import accumulate, chunk
from oomguard._runtime.draws import random_part


def variable_behind(handle: Value, tensor: tf.Tensor) -> BareVariable:
    return BareVariable(tensor, held_by(handle).dtype)


def held_by(handle: Value) -> Value:
    assert handle.held, "It must be a variable's handle."
    return handle.held


# On a GPU, int64 lives on the device and a shape on the host: each would cost a copy back.


def _factors(node: Node, sizes: tf.Tensor, *like: tf.Tensor) -> Sequence[tf.Tensor]:
    with tf.device("CPU"):
        size, total = tf.unstack(tf.cast(sizes[node.attributes["row"]], tf.int64))
        new, old = (total, size) if node.attributes["to_batch"] else (size, total)
        entries = np.array(node.attributes["entries"], np.int32)
        if like:
            positions = tf.reshape(tf.range(tf.size(like[0])), tf.shape(like[0]))
            is_scaled = tf.reduce_any(positions[..., None] == entries, -1)
        else:
            is_scaled = chunk.scaled_entries(node)
        return [tf.where(is_scaled, factor, 1) for factor in (new, tf.maximum(old, 1))]


def _scale(node: Node, shape: tf.Tensor, times: tf.Tensor, over: tf.Tensor) -> Sequence[tf.Tensor]:
    """A length of -1 stays open, because the division rounds down."""
    with tf.device("CPU"):
        product = tf.raw_ops.Mul(x=tf.raw_ops.Cast(x=shape, DstT=tf.int64), y=times)
        quotient = tf.raw_ops.FloorDiv(x=product, y=over)
        if node.attributes["to_batch"]:  # Scaling up takes an open length below -1.
            quotient = tf.maximum(quotient, -1)
        return [tf.raw_ops.Cast(x=quotient, DstT=shape.dtype)]


def _share(node: Node, mean: tf.Tensor, sizes: tf.Tensor) -> Sequence[tf.Tensor]:
    size, total = tf.unstack(tf.cast(sizes[node.attributes["row"]], tf.float64))
    # The mean of no rows is NaN, and must count for nothing.
    return [tf.math.multiply_no_nan(mean, tf.cast(size / total, mean.dtype))]


def _new_total(node: Node, edges: tf.Tensor) -> Sequence[tf.Tensor]:
    held = held_by(node.outputs[0])
    # The first edge is 0. It is known only at run time, which keeps the zeros from being stored.
    zeros = tf.zeros(tf.constant(held.traced_shape, tf.int64) + edges[0], held.dtype)
    return [temporary_variable(zeros, any_shape=True).handle]


def _add_to(node: Node, total: tf.Tensor, term: tf.Tensor) -> Sequence[tf.Tensor]:
    tf.raw_ops.AssignAddVariableOp(
        resource=total, value=tf.cast(term, held_by(node.inputs[0]).dtype)
    )
    return ()


def _take_total(node: Node, handle: tf.Tensor) -> Sequence[tf.Tensor]:
    total, held = variable_behind(node.inputs[0], handle), held_by(node.inputs[0])
    value = tf.reshape(
        tf.raw_ops.ReadVariableOp(resource=handle, dtype=held.dtype), held.traced_shape
    )
    restore_value(total, tf.zeros([0], held.dtype))
    return [tf.cast(value, node.outputs[0].dtype)]


LOWERINGS: dict[str, Callable[..., Sequence[tf.Tensor]]] = {
    accumulate.ADD_TO: _add_to,
    accumulate.NEW_TOTAL: _new_total,
    accumulate.TAKE_TOTAL: _take_total,
    chunk.FACTORS: _factors,
    chunk.RANDOM_PART: lambda *arguments: [random_part(*arguments)],
    chunk.SCALE: _scale,
    chunk.SHARE: _share,
    chunk.SQUEEZE_AXES: lambda node, tensor: [tf.squeeze(tensor, node.attributes["axes"])],
}
