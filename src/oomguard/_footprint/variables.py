"""The exact size of a model's weights, optimizer slots and gradients."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from oomguard._compat.keras import optimizers, sizing
from oomguard._compat.keras.models import layers_of, optimizers_of
from oomguard._footprint.dry_run import DryRun, dry_run
from oomguard._types import Builder, Model, Nest, Variable


class Weight(NamedTuple):
    layer: str
    size: int
    trained: bool
    allocated: bool = False


@dataclass(frozen=True)
class LayerVariables:
    """One layer's bytes. The model's slots are shared out in proportion to trainable weights."""

    name: str
    parameters: int
    optimizer_slots: int
    gradients: int

    @property
    def total(self) -> int:
        return self.parameters + self.optimizer_slots + self.gradients


@dataclass(frozen=True)
class Variables:
    """Bytes that no batch size changes.

    Attributes:
        parameters: Every weight, frozen or not; a shared one once.
        optimizer_slots: Every variable of the optimizer, its counters included.
        gradients: One dense gradient for each trainable weight.
        unallocated_slots: The part of `optimizer_slots` that does not exist yet.
        layers: The layers that have weights, the largest first.
    """

    parameters: int
    optimizer_slots: int
    gradients: int
    unallocated_slots: int
    layers: tuple[LayerVariables, ...]

    @property
    def total(self) -> int:
        return self.parameters + self.optimizer_slots + self.gradients


def size_model(model: Model, inputs: Nest = None) -> Variables:
    """Sizes `model` and leaves it as it is.

    Args:
        inputs: `tf.TensorSpec`s nested like `x`, batch axis included. Only a model that has not
            been built needs them.
    """
    with dry_run(model) as run:
        build_variables(model, inputs, run)
        return count_variables(model, run)


def size_builder(build: Builder, input_shape: Nest, inputs: Nest = None) -> Variables:
    """Sizes the model that `build(input_shape)` would return, without allocating it.

    Args:
        inputs: As for `size_model`. By default, float32 tensors of `input_shape`.
    """
    with dry_run(build) as run:
        model = build_hollow(build, input_shape, run)
        build_variables(model, _specs(input_shape) if inputs is None else inputs, run)
        return count_variables(model, run)


def call_builder(build: Builder, input_shape: Nest) -> Any:
    model = build(input_shape)
    if not sizing.is_model(model):
        raise TypeError(f"A builder should return a compiled Keras model. Received: {model!r}")
    return model


def build_hollow(build: Builder, input_shape: Nest, run: DryRun) -> Any:
    try:
        return call_builder(build, input_shape)
    except Exception:  # Perhaps it needs values, to `adapt` a layer. If not, it raises again.
        pass
    with run.eagerly():
        return call_builder(build, input_shape)


def count_variables(model: Model, run: DryRun, *, inference: bool = False) -> Variables:
    """Adds up the variables that `model` and, unless for inference, its optimizers have now."""
    owners = {key: name for layer, name in layer_names(model) for key in _distinct(layer.weights)}
    trained = {} if inference else _distinct(model.trainable_weights)
    weights = [
        Weight(
            owners.get(key, model.name), bytes_of(weight), key in trained, run.is_allocated(weight)
        )
        for key, weight in _distinct(model.weights).items()
    ]
    if inference:
        return add_up(weights, 0, 0)
    slots = _distinct(
        slot for optimizer in optimizers_of(model) for slot in optimizers.state_of(optimizer)
    ).values()
    unallocated = [slot for slot in slots if not run.is_allocated(slot)]
    return add_up(weights, sum(map(bytes_of, slots)), sum(map(bytes_of, unallocated)))


def add_up(weights: Sequence[Weight], slots: int, unallocated_slots: int) -> Variables:
    parameters: Counter[str] = Counter()
    gradients: Counter[str] = Counter()
    for weight in weights:
        parameters[weight.layer] += weight.size
        gradients[weight.layer] += weight.size if weight.trained else 0
    trained = gradients.total()
    layers = [
        LayerVariables(name, size, slots * gradients[name] // max(trained, 1), gradients[name])
        for name, size in parameters.items()
    ]
    return Variables(
        parameters=parameters.total(),
        optimizer_slots=slots,
        gradients=trained,
        unallocated_slots=unallocated_slots,
        layers=tuple(sorted(layers, key=lambda layer: -layer.total)),
    )


def layer_names(model: Model) -> list[tuple[Any, str]]:
    """The layers that `summary` lists, with nested models opened: "backbone/conv1"."""
    named = []
    for layer in model.layers:
        named.append((layer, layer.name))
        if sizing.is_model(layer):
            named += [(inner, f"{layer.name}/{name}") for inner, name in layer_names(layer)]
    return named


def placeholders(specs: Nest) -> Any:
    """Returns symbolic tensors nested like `specs`."""
    return tf.nest.map_structure(
        lambda spec: spec and tf.compat.v1.placeholder(spec.dtype, spec.shape),
        specs,
        expand_composites=True,
    )


def build_variables(model: Model, inputs: Nest, run: DryRun) -> None:
    """Creates the weights and slots that a first step would."""
    if inputs is not None and not all(layer.built for layer in layers_of(model)):
        # A model with its own `train_step` need not have a `call`.
        with suppress(NotImplementedError):
            model(placeholders(inputs))
    # With several optimizers, only tracing the step shows which one updates which weights.
    if len(only := optimizers_of(model)) == 1 and model.trainable_weights:
        run.build_slots(only[0], model.trainable_weights)


def _specs(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {key: _specs(shape) for key, shape in shapes.items()}
    if all(size is None or hasattr(size, "__index__") for size in shapes):
        return tf.TensorSpec([None, *shapes])
    return [_specs(shape) for shape in shapes]


def _distinct(variables: Iterable[Variable]) -> dict[int, Any]:
    weights = filter(tf.is_tensor, variables)  # Keras 2 also lists vocabularies, kept on the host.
    return {id(optimizers.raw(variable)): variable for variable in weights}


def bytes_of(variable: Variable) -> int:
    stored = optimizers.raw(variable)
    return math.prod(stored.shape.as_list()) * stored.dtype.size
