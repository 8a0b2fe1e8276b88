"""Copying one operation from a traced graph into the graph that is being traced."""

from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.python.ops import handle_data_util

# These refer to the operation's neighbours in its old graph.
_LEFT_BEHIND = ("_class", "_acd_function_control_output")


def copy_operation(
    operation: tf.Operation,
    inputs: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    after: Sequence[tf.Operation],
    changed: Mapping[str, tf.compat.v1.AttrValue] | None = None,
) -> tf.Operation:
    """Adds `operation` to the default graph, with other inputs and `changed` attributes."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {k: v for k, v in operation.node_def.attr.items() if k not in _LEFT_BEHIND}
    for name in _functions_named({k: v for k, v in attributes.items() if k not in (changed or ())}):
        _copy_function(name, operation.graph, graph)
    attributes.update(changed or {})
    copy = graph._create_op_internal(
        operation.type, list(inputs), dtypes, name=operation.name, attrs=attributes
    )
    if operation.device:
        copy._set_device(operation.device)
    if after:
        copy._add_control_inputs(after)
    return copy


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    """Tells `target` the shape and type of what the resource or list `source` holds."""
    handle_data_util.copy_handle_data(source, target)


def held_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """Returns the shape and type of the variable behind a symbolic handle, if it has one."""
    held = handle_data_util.get_resource_handle_data(handle).shape_and_type
    if len(held) != 1:
        return None
    return tf.TensorSpec(tf.TensorShape(held[0].shape), tf.as_dtype(held[0].dtype))


def _copy_function(name: str, owner: tf.Graph, graph: tf.Graph) -> None:
    while (function := owner._get_function(name)) is None:
        owner = owner.outer_graph
    graph._add_function_recursive(function)
    # TensorFlow leaves out the `Defun`s that it calls, as the CTC loss does.
    for node in function.cached_definition.node_def:
        for inner in (node.op, *_functions_named(node.attr)):
            if owner._get_function(inner) and not graph._get_function(inner):
                _copy_function(inner, owner, graph)


def _functions_named(attributes: Mapping[str, tf.compat.v1.AttrValue]) -> Iterator[str]:
    for value in attributes.values():
        for function in (value.func, *value.list.func):
            if function.name:
                yield function.name
