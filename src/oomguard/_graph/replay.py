"""Running part of a traced function as a function of its own.

Symbolic tensors cannot be dictionary keys, so tensors are looked up by name.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation
from oomguard._graph.walk import each_after_its_needs, reach
from oomguard._types import ConcreteFunction


def operations_between(
    inputs: Iterable[tf.Tensor], outputs: Iterable[tf.Tensor], targets: Iterable[tf.Operation] = ()
) -> list[tf.Operation]:
    """Returns what must run to compute `outputs` and run `targets`, in an order that works.

    Only data edges are followed, so a variable is written only if the write is in `targets`.
    """
    given = {tensor.name for tensor in inputs}

    def producers(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
        return [tensor.op for tensor in tensors if tensor.name not in given]

    needed = reach([*producers(outputs), *targets], lambda op: producers(op.inputs))
    return in_order({op for op in needed if op.type != "Placeholder"})


def in_order(operations: Collection[tf.Operation]) -> list[tf.Operation]:
    """Sorts a set of operations as they were traced, but each after those that it waits for.

    The two orders differ: a loop gains inputs when its gradient is traced.
    """

    def needs(op: tf.Operation) -> list[tf.Operation]:
        earlier = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        return [other for other in reversed(earlier) if other in operations]

    traced = next(iter(operations)).graph.get_operations() if operations else []
    return each_after_its_needs((op for op in traced if op in operations), needs)


def replay(
    function: ConcreteFunction,
    operations: Iterable[tf.Operation],
    given: Mapping[str, tf.Tensor],
    *,
    keep_shapes: bool = True,
) -> dict[str, tf.Tensor]:
    """Copies some of `function`'s operations into the function that is being traced.

    Control dependencies among them are kept, and those on other operations are dropped. A loop, a
    branch or a call is one operation.

    Args:
        function: The trace that the operations belong to. What it captured is captured again.
        operations: Each one after those that it reads from.
        given: What stands in for the tensors that they read and do not compute, by name.
        keep_shapes: Whether copies get the static shapes of their originals. Turn it off if
            `given` has sizes that the trace would not accept.

    Returns:
        `given`, and the copy of each operation's results, by the original's name.
    """
    graph = tf.compat.v1.get_default_graph()
    captured = _captured_by(function)
    variables = {id(variable.handle): variable for variable in function.graph.variables}
    tensors = dict(given)
    copies: dict[tf.Operation, tf.Operation] = {}

    def stand_in(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.name not in tensors:
            outer = captured[tensor.name]
            if id(outer) in variables:
                graph.watch_variable(variables[id(outer)])
            tensors[tensor.name] = graph.capture(outer)
        return tensors[tensor.name]

    for operation in operations:
        after = [copies[other] for other in operation.control_inputs if other in copies]
        copy = copy_operation(operation, list(map(stand_in, operation.inputs)), after)
        copies[operation] = copy
        for original, result in zip(operation.outputs, copy.outputs, strict=True):
            if keep_shapes:
                result.set_shape(original.shape)
                copy_handle_data(original, result)
            tensors.setdefault(original.name, result)
    return tensors


def as_function(
    function: ConcreteFunction,
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    operations: Collection[tf.Operation] | None = None,
    *,
    jit_compile: bool = False,
) -> ConcreteFunction:
    """Returns a function from `inputs` to a list of `outputs`, all tensors of `function`'s graph.

    It runs `operations`, with their side effects; by default, just what the outputs need.
    """
    if operations is None:
        operations = operations_between(inputs, outputs)

    def part(*arguments: tf.Tensor) -> list[tf.Tensor]:
        given = {}
        for original, argument in zip(inputs, arguments, strict=True):
            copy_handle_data(original, argument)
            given[original.name] = argument
        tensors = _captured_by(function) | replay(function, operations, given)
        return [tensors[tensor.name] for tensor in outputs]

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    return tf.function(part, autograph=False, jit_compile=jit_compile).get_concrete_function(*specs)


def arguments_of(function: ConcreteFunction) -> list[tf.Tensor]:
    """Returns the placeholders of the function's flat arguments, without those of its captures."""
    inputs = function.graph.inputs
    return inputs[: len(inputs) - len(function.captured_inputs)]


def _captured_by(function: ConcreteFunction) -> dict[str, tf.Tensor]:
    """The tensors that `function` captured, by the names of their placeholders."""
    outer = function.captured_inputs
    inner = function.graph.inputs[len(function.graph.inputs) - len(outer) :]
    return {placeholder.name: tensor for placeholder, tensor in zip(inner, outer, strict=True)}
