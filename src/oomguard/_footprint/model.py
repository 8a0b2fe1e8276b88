"""The footprint of a Keras model, from one trace of its own training step."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from oomguard._footprint import variables
from oomguard._footprint.batches import Batch
from oomguard._footprint.breakdown import BatchedStep, footprint_of
from oomguard._footprint.dry_run import dry_run
from oomguard._footprint.program import read_function, shape_of
from oomguard._footprint.result import Footprint
from oomguard._keras_compat import sizing
from oomguard._keras_compat.models import optimizers_of, uses_autograph
from oomguard._keras_compat.version import keras_of
from oomguard._patching import intercepted

_LAYER_MARK = re.compile(r"oomguard_layer(\d+)")


def estimate_model(source: Callable[[], Any], owner: object, batch: Batch, size: int) -> Footprint:
    """Sizes the model that `source` returns in a dry run, and leaves `owner` as it was."""
    try:
        return _estimate(source, owner, batch, size, traced_batch=None)
    except _TracingError:
        pass
    try:  # Some steps, and stateful layers, need to know their batch size when they are traced.
        return _estimate(source, owner, batch, size, traced_batch=size)
    except _TracingError as failure:
        error = failure.args[0]
    raise error


class _TracingError(Exception):
    """Carries whatever the model's own code raised."""


def _estimate(
    source: Callable[[], Any], owner: object, batch: Batch, size: int, traced_batch: int | None
) -> Footprint:
    with dry_run(owner) as run:
        model = source()
        specs = _batched(batch.specs or (_declared_inputs(model),), traced_batch)
        _require_known_sizes(specs)
        try:
            variables.build_variables(model, specs[0])
            if len(specs) == 1 and getattr(model, "loss", None):
                specs += _batched((_labels(model, specs[0]),), traced_batch)
            with _layers_marked(model) as names:
                function = _trace(model, specs)
        except Exception as error:
            raise _TracingError(error) from None
        counted = variables.count_variables(model, run)
        weight_shapes = {tuple(weight.shape) for weight in model.weights}
        program = read_function(function.graph, compiled=sizing.compiles_with_xla(model))
        notes = [] if optimizers_of(model) else ["training (the model is not compiled)"]

    def layer_of(operation: str) -> str:
        marks = _LAYER_MARK.findall(operation)
        return names[int(marks[-1])] if marks else "(loss and other)"

    fed = tf.nest.flatten(specs, expand_composites=True)
    shapes = [shape_of(spec) for spec in fed if spec is not None]
    step = BatchedStep(program, shapes, traced_batch, weight_shapes)
    footprint = footprint_of(step, counted, size, layer_of, notes)
    footprint.unsized = [re.sub(rf"{_LAYER_MARK.pattern}\w*/", "", it) for it in footprint.unsized]
    return footprint


def _trace(model: Any, specs: tuple[Any, ...]) -> Any:
    def step(data: Any) -> Any:
        if optimizers_of(model):
            return model.train_step(data)
        # Not compiled: any loss on the outputs keeps the same activations.
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(model(data[0], training=True))
            loss = sum([tf.reduce_sum(tf.cast(out, tf.float32) ** 2) for out in outputs])
        return tape.gradient(loss, model.trainable_weights)

    data = specs if len(specs) > 1 or not optimizers_of(model) else specs[0]
    return tf.function(step, autograph=uses_autograph(model)).get_concrete_function(data)


@contextmanager
def _layers_marked(model: Any) -> Iterator[list[str]]:
    """Puts each layer's operations in a numbered scope. Keras' own scopes renumber the names."""
    named = [pair for pair in variables.layer_names(model) if not sizing.is_model(pair[0])]
    numbers = {id(layer): number for number, (layer, _) in enumerate(named)}

    def call(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(layer) not in numbers:
            return original(layer, *args, **kwargs)
        with tf.name_scope(f"oomguard_layer{numbers[id(layer)]}"):
            return original(layer, *args, **kwargs)

    with intercepted(keras_of(model).layers.Layer, "__call__", call):
        yield [name for _, name in named]


def _declared_inputs(model: Any) -> Any:
    inputs = sizing.declared_inputs(model)
    if inputs is None:
        raise ValueError(f"{model.name!r} does not declare the shape of its input. {_PASS_X}")
    return inputs


def _require_known_sizes(specs: tuple[Any, ...]) -> None:
    for spec in tf.nest.flatten(specs):
        is_dense = isinstance(spec, tf.TensorSpec)
        if is_dense and not (spec.shape.rank and spec.shape[1:].is_fully_defined()):
            raise ValueError(f"An input of shape {spec.shape} can be of any size. {_PASS_X}")


_PASS_X = (
    "Pass the largest batch as `x`, in arrays or `tf.TensorSpec`s "
    "(on the command line, `--input-shape`)."
)


def _batched(specs: tuple[Any, ...], batch_size: int | None) -> tuple[Any, ...]:
    def with_batch(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
            return spec
        return tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype)

    return tf.nest.map_structure(with_batch, specs)


def _labels(model: Any, inputs: Any) -> Any:
    """Labels are shaped like the outputs, less the class axis under a sparse loss."""
    outputs = model(variables.placeholders(inputs))
    flat = tf.nest.flatten(outputs)
    losses = model.loss
    if isinstance(losses, dict) and not isinstance(outputs, dict):
        losses = [losses.get(name) for name in model.output_names]
    elif isinstance(losses, dict):
        losses = {name: losses.get(name) for name in outputs}
    losses = tf.nest.flatten(losses)
    labels = [
        tf.TensorSpec(output.shape[:-1], tf.int32)
        if sizing.loss_name(loss).startswith("sparse")
        else tf.TensorSpec(output.shape)
        for output, loss in zip(flat, losses * len(flat), strict=False)
    ]
    return tf.nest.pack_sequence_as(outputs, labels)
