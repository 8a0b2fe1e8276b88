"""What a guard needs to know about a Keras model and its training loop."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from oomguard._compat.keras.version import is_from_keras, is_keras3, keras_of
from oomguard._patching import patched

# Keras' own layers that run code of the user's, which may mix samples.
_WRAPPERS_OF_USER_CODE = ("Lambda", "TFOpLambda", "SlicingOpLambda", "AddLoss", "TFSMLayer")


def layers_of(model: Any) -> list[Any]:
    """Returns the model and every layer in it, however deep."""
    return list(model._flatten_layers())


def optimizers_of(model: Any) -> list[Any]:
    """Returns the optimizers that the model or one of its layers keeps as an attribute."""
    found = {
        id(value): value
        for layer in layers_of(model)
        for attribute in vars(layer).values()
        for value in _members(attribute)
        if hasattr(type(value), "apply_gradients")
    }
    return list(found.values())


def _members(attribute: Any) -> Sequence[Any]:
    if isinstance(attribute, dict):
        return list(attribute.values())
    return attribute if isinstance(attribute, list | tuple) else [attribute]


def overrides(model: Any, method: str) -> bool:
    """Whether the user replaced one of `keras.Model`'s methods, in a subclass or on the model."""
    return not is_from_keras(getattr(model, method))


def keeps_samples_apart(model: Any) -> bool:
    """Whether the model is made only of Keras' own layers, none working across the batch axis."""
    for layer in layers_of(model):
        if not is_from_keras(type(layer)) or type(layer).__name__ in _WRAPPERS_OF_USER_CODE:
            return False
        # Keras 3 keeps `keras.ops` calls between layers as operations of their own.
        if len(getattr(layer, "_operations", ())) > len(getattr(layer, "layers", ())):
            return False
        functions = (getattr(layer, name, None) for name in ("activation", "activity_regularizer"))
        if not all(is_from_keras(function) for function in functions if function):
            return False
        if 0 in tf.nest.flatten(getattr(layer, "axis", None)):
            return False
    return True


def batch_normalizations(model: Any) -> list[str]:
    """Returns the names of the layers that normalise by the statistics of a training batch."""
    kind = keras_of(model).layers.BatchNormalization
    return [layer.name for layer in layers_of(model) if isinstance(layer, kind) and layer.trainable]


def batch_padders(model: Any) -> list[str]:
    """Returns the names of the layers that pad text to the longest in its batch."""
    return [
        layer.name
        for layer in layers_of(model)
        if isinstance(layer, keras_of(model).layers.TextVectorization)
        and layer._output_mode == "int"
        and not (layer._output_sequence_length or layer._ragged)
    ]


def has_image_layers(model: Any) -> bool:
    """Whether a layer treats two axes as space. Rank alone does not make an input an image."""
    kinds = {kind.__name__ for layer in layers_of(model) for kind in type(layer).__mro__}
    return any("2D" in kind or kind == "Resizing" for kind in kinds)


def stateful_layers(model: Any) -> list[str]:
    """Returns the names of the layers that carry a state for each row of the batch."""
    recurrent = keras_of(model).layers.RNN
    return [lay.name for lay in layers_of(model) if isinstance(lay, recurrent) and lay.stateful]


def loss_meters(model: Any) -> list[Any]:
    """Returns the meters that weigh each value of an unreduced loss by the size of its batch.

    Those are Keras 2's. Keras 3 takes the values' mean first.
    """
    losses = None if is_keras3(model) else model.compiled_loss
    return [losses._total_loss_mean, *losses.metrics] if losses else []


def output_meters(model: Any) -> list[Any]:
    """Returns the meters that weigh a batch by its static size, and by 1 if that is unknown.

    Those are Keras 3's, for each output's loss. Only its first trace knows the size.
    """
    losses = getattr(model, "_compile_loss", None) if is_keras3(model) else None
    return list(losses.metrics) if losses else []


def uses_autograph(model: Any) -> bool:
    return not is_keras3(model)


def steps_per_call(model: Any) -> int:
    """Returns how many batches the present call of a step function should run."""
    if is_keras3(model):
        return int(getattr(model, "steps_per_execution", 1))
    # Keras 2 lowers this variable for the last call of an epoch.
    steps = model._steps_per_execution
    return 1 if steps is None else int(steps.numpy())


def look_up_test_function_at_each_step(model: Any) -> None:
    """Makes the `evaluate` that is under way heed changes to `model.test_function`.

    Keras 3's does. Keras 2's hands it to a local runner before any callback hears of the run.
    """
    frame = None if is_keras3(model) else inspect.currentframe()
    while frame:
        if "test_function_runner" in frame.f_code.co_varnames:
            runner = frame.f_locals["test_function_runner"]
            runner._function = lambda *args: model.test_function(*args)
            return
        frame = frame.f_back


def lend_graph_to_tensorboard(model: Any, graph: tf.Graph) -> None:
    """Keras 2's TensorBoard callback wants the graph of a stock step that may never have run."""
    stock = None if is_keras3(model) else model.train_tf_function
    if stock is not None and not hasattr(stock, "_concrete_variable_creation_fn"):
        stock._concrete_variable_creation_fn = SimpleNamespace(graph=graph)  # Until its own trace.


def batches_of(model: Any, mode: str, source: Any) -> Iterator[Any]:
    """Yields and counts the batches of one call of `model.{mode}_function(source)`."""
    if is_keras3(model):
        # `predict` has already taken its batches; the others pass an iterator.
        yield from map(_without_optionals, itertools.islice(source, steps_per_call(model)))
        return
    for _ in range(steps_per_call(model)):
        yield source.get_next()
        getattr(model, f"_{mode}_counter").assign_add(1, read_value=False)


def _without_optionals(batch: Any) -> Any:
    """Keras 3 carries an optional input that is absent through `tf.data` as an empty `Optional`."""
    leaves = tf.nest.flatten(batch)
    if not any(isinstance(leaf, tf.experimental.Optional) for leaf in leaves):
        return batch
    present = [None if isinstance(leaf, tf.experimental.Optional) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(batch, present)


def synchronised_logs(model: Any) -> Callable[[], dict[str, tf.Tensor]] | None:
    """Returns how to get a step's logs across replicas, or None if they are the replicas' mean."""
    return None if is_keras3(model) else model.get_metrics_result


@contextmanager
def any_input_size(model: Any) -> Iterator[None]:
    """Lets the model, and the models in it, be called on images of another size than declared.

    Their layers still check what they are given, so a `Dense` after a `Flatten` objects.
    """
    with ExitStack() as stack:
        for layer in layers_of(model):
            for part in (layer, getattr(layer, "_functional", None)):
                if isinstance(part, keras_of(model).Model):
                    stack.enter_context(patched(part, "_manual_input_spec", None))
        yield
