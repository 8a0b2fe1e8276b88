"""Stages of an update that run side by side, as one function that also makes their copies.

Each stage is a copy of part of the optimizer's own traced code. It is given temporary variables on
the device in place of the slots that live on the host, so XLA and fused kernels work as usual.
One lane's copies overlap with another's arithmetic, which they could not if Python made them.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat
from oomguard._compat.tensorflow.host import blank_tensor, to_host_memory, written_into
from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation, held_spec
from oomguard._compat.tensorflow.variables import (
    BareVariable,
    restore_value,
    shared_value,
    temporary_variable,
)
from oomguard._execution.offload.buffers import HOST_BUFFERS
from oomguard._execution.offload.slots import is_on_host
from oomguard._execution.rollback import size_of
from oomguard._graph.update_stages import LARGE, Stage, bytes_of, inputs_of
from oomguard._types import ConcreteFunction

Value: TypeAlias = tf.Tensor | tf.Variable
"""A variable stands for a slot on the host. Any other is given by its handle."""


class _Route(NamedTuple):
    """The lanes' function for one placement of their inputs, and the inputs that it copies."""

    function: ConcreteFunction
    fetched: list[str]


class Lanes:
    """Runs `stages` at once, on `device`.

    Attributes:
        outputs: The tensors of the update's graph that a call returns; the large ones on the host.
        bytes_to_device, bytes_to_host: What its latest call moved.
    """

    def __init__(self, stages: Sequence[Stage], device: str, jit_compile: bool) -> None:
        self._device = device
        self._stages = [(it, _trace(it, jit_compile and not it.summarised)) for it in stages]
        self.outputs = [tensor for stage in stages for tensor in stage.outputs]
        made = {tensor.name for tensor in self.outputs}
        self._inputs = {t.name: t for stage in stages for t in stage.inputs if t.name not in made}
        self._large = [name for name, tensor in self._inputs.items() if bytes_of(tensor) >= LARGE]
        self._routes: dict[frozenset[str], _Route] = {}
        self.bytes_to_device = self.bytes_to_host = 0

    def __call__(self, values: Mapping[str, Value]) -> list[tf.Tensor]:
        """`values` are by the names of the update's tensors."""
        on_host = frozenset(name for name in self._large if self._is_on_host(values[name]))
        if on_host not in self._routes:
            self._routes[on_host] = self._route(on_host)
        route = self._routes[on_host]
        fetched = [values[name] for name in route.fetched]
        slots = [value for value in fetched if not isinstance(value, tf.Tensor)]
        # A slot gets new memory, because the user may hold a tensor that shares its present one.
        blanks = [blank_tensor(tuple(it.shape), it.dtype, HOST_BUFFERS.lend) for it in slots]
        given = (values[name] for name in self._inputs)
        arguments = [value if isinstance(value, tf.Tensor) else value.handle for value in given]
        results = call_flat(route.function, [*arguments, *blanks]) or []

        self.bytes_to_device, self.bytes_to_host = size_of(fetched), size_of(slots)
        for place, result in enumerate(results):
            if (size := size_of([result])) >= LARGE:
                results[place] = to_host_memory(result, HOST_BUFFERS.lend)
                self.bytes_to_host += size
        return results

    def _is_on_host(self, value: Value) -> bool:
        return not isinstance(value, tf.Tensor) or is_on_host(value, self._device)

    def _route(self, on_host: frozenset[str]) -> _Route:
        """The function takes the inputs, and a blank tensor for each slot that it fetches."""

        def stays_on_host(stage: Stage) -> bool:
            return bool(stage.summarised) and stage.summarised <= on_host

        needed = {t.name for it, _ in self._stages if not stays_on_host(it) for t in it.inputs}
        inputs = list(self._inputs.values())
        fetched = [tensor for tensor in inputs if tensor.name in on_host & needed]
        slots = {it.name: held_spec(it) for it in fetched if it.dtype == tf.resource}

        def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
            values, blanks = _by_name(inputs, arguments[: len(inputs)]), arguments[len(inputs) :]
            homes = {name: BareVariable(values[name], spec.dtype) for name, spec in slots.items()}
            copies = {t.name: self._fetch(homes.get(t.name, values[t.name])) for t in fetched}
            for stage, function in self._stages:
                given = values if stays_on_host(stage) else values | copies
                with tf.device("CPU") if stays_on_host(stage) else nullcontext():
                    results = call_flat(function, [given[tensor.name] for tensor in stage.inputs])
                values.update(_by_name(stage.outputs, results or ()))
            for (name, home), blank in zip(homes.items(), blanks, strict=True):
                updated = shared_value(BareVariable(copies[name], home.dtype))
                restore_value(home, written_into(blank, updated))
            return [values[tensor.name] for tensor in self.outputs]

        specs = *_specs(inputs), *slots.values()
        function = tf.function(run, autograph=False).get_concrete_function(*specs)
        return _Route(function, [tensor.name for tensor in fetched])

    def _fetch(self, value: tf.Tensor | BareVariable) -> tf.Tensor:
        """Returns a tensor's copy on the device, or the handle of a slot's."""
        if isinstance(value, BareVariable):
            present = shared_value(value)
            with tf.device(self._device):
                return temporary_variable(present).handle
        # A CPU would read the tensor where it lies, and the cap on its memory would not count it.
        with tf.device(self._device):
            return tf.raw_ops.DeepCopy(x=value) if "CPU" in self._device else tf.identity(value)


def _trace(stage: Stage, jit_compile: bool) -> ConcreteFunction:
    def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = _by_name(stage.inputs, arguments)
        # In order, or TensorFlow would hold the temporaries of all the variables at once.
        previous: list[tf.Operation] = []
        for op in stage.operations:
            inputs = [values[tensor.name] for tensor in inputs_of(op)]
            if not jit_compile and _replaces_a_weight(op, stage):
                with tf.control_dependencies(previous):
                    copy = _assign_in_place(*inputs)
            else:
                copy = copy_operation(op, inputs, previous if inputs else [])
            previous = [copy] if inputs else previous
            values.update(zip((tensor.name for tensor in op.outputs), copy.outputs, strict=True))
        return [values[tensor.name] for tensor in stage.outputs]

    function = tf.function(run, autograph=False, jit_compile=jit_compile)
    return function.get_concrete_function(*_specs(stage.inputs))


def _specs(tensors: Sequence[tf.Tensor]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def _by_name(originals: Sequence[tf.Tensor], copies: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    for original, copy in zip(originals, copies, strict=True):
        copy_handle_data(original, copy)
    return {original.name: copy for original, copy in zip(originals, copies, strict=True)}


def _replaces_a_weight(op: tf.Operation, stage: Stage) -> bool:
    if op.type != "AssignVariableOp":
        return False
    handle, value = inputs_of(op)
    return handle.name in stage.weights and value.dtype in (tf.float32, tf.float64)


def _assign_in_place(handle: tf.Tensor, value: tf.Tensor) -> tf.Operation:
    """Assigning, as weight decay does, would move every weight and scatter the free memory.

    The difference of two floats within a factor of two is exact, so weight decay is unchanged.
    """
    change = value - tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
    return tf.raw_ops.AssignAddVariableOp(resource=handle, value=change)
