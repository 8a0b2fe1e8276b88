"""Copying one node's operation into the graph that is being traced."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation
from oomguard._ir.program import Node, Value


def copy_node(
    node: Node,
    inputs: Sequence[tf.Tensor],
    after: Sequence[tf.Operation] = (),
    changed: Mapping[str, tf.compat.v1.AttrValue] | None = None,
) -> tf.Operation:
    """Copies the operation with other inputs, and with `changed` attributes."""
    dtypes = [tf.as_dtype(value.dtype) for value in node.outputs]
    copy = copy_operation(node.operation, inputs, dtypes, after, changed)
    for value, result in zip(node.outputs, copy.outputs, strict=True):
        describe_contents(value, result)
    return copy


def describe_contents(value: Value, tensor: tf.Tensor) -> None:
    """Tells a handle or a list what it holds, where the traced tensor knew."""
    if value.source is not None and (value.is_resource or value.is_container):
        copy_handle_data(value.source, tensor)
