"""What a guard needs to know about a Keras model and its training loop."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from oomguard._compat.keras.data import as_tensor
from oomguard._compat.keras.version import is_from_keras, is_keras3, keras_of
from oomguard._compat.tensorflow.functions import unwrapped
from oomguard._compat.tensorflow.replicas import per_replica
from oomguard._patching import all_of, patched
from oomguard._types import Layer, Model, Nest


def layers_of(model: Model) -> list[Any]:
    """Returns the model and every layer in it, however deep."""
    return list(model._flatten_layers())


def weights_of(layer: Layer) -> list[Any]:
    """Leaves out the lookup tables that Keras 2 lists among a layer's weights."""
    return [weight for weight in layer.weights if hasattr(weight, "shape")]


def optimizers_of(model: Model) -> list[Any]:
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


def overrides(model: Model, method: str) -> bool:
    """Whether the user replaced one of `keras.Model`'s methods, in a subclass or on the model."""
    return not is_from_keras(getattr(model, method))


def has_image_layers(model: Model) -> bool:
    """Whether a layer treats two axes as space. Rank alone does not make an input an image."""
    kinds = {kind.__name__ for layer in layers_of(model) for kind in type(layer).__mro__}
    return any("2D" in kind or kind == "Resizing" for kind in kinds)


def stateful_layers(model: Model) -> list[str]:
    """Returns the names of the layers that carry a state for each row of the batch."""
    recurrent = keras_of(model).layers.RNN
    return [lay.name for lay in layers_of(model) if isinstance(lay, recurrent) and lay.stateful]


def output_meters(model: Model) -> list[Any]:
    """Returns the meters that weigh a batch by its static size, and by 1 if that is unknown.

    Those are Keras 3's, for each output's loss. Only its first trace knows the size.
    """
    losses = getattr(model, "_compile_loss", None) if is_keras3(model) else None
    return list(getattr(losses, "metrics", ()))  # Keras 3.0 to 3.4 log no such losses.


def uses_autograph(model: Model) -> bool:
    return not is_keras3(model)


def steps_per_call(model: Model) -> int:
    """Returns how many batches the present call of a step function should run."""
    if is_keras3(model):
        return int(getattr(model, "steps_per_execution", 1))
    # Keras 2 lowers this variable for the last call of an epoch.
    steps = model._steps_per_execution
    return 1 if steps is None else int(steps.numpy())


def counting_steps_per_call(model: Model, mode: str) -> Callable[[], int]:
    """Returns `steps_per_call` for this run, which waits for the device only where Keras does."""
    stays_at_one = steps_per_call(model) == 1 and not _reads_its_step_count(model, mode)
    return lambda: 1 if stays_at_one else steps_per_call(model)


def make_function_again(model: Model, mode: str) -> None:
    """Replaces `model.{mode}_function` by one of the same kind, which has no traces yet."""
    steps = steps_per_call(model)
    # While Keras 2 has lowered its count to 1, it would make a function for single steps.
    is_lowered = steps == 1 and _reads_its_step_count(model, mode)
    if is_lowered:
        model._steps_per_execution.assign(2)
    getattr(model, f"make_{mode}_function")(force=True)
    if is_lowered:
        model._steps_per_execution.assign(steps)


def _reads_its_step_count(model: Model, mode: str) -> bool:
    """Whether `model.{mode}_function` is the one that Keras 2 makes for several steps a call."""
    code = getattr(unwrapped(getattr(model, f"{mode}_function"))[0], "__code__", None)
    return code is not None and "_steps_per_execution" in code.co_names


def look_up_test_function_at_each_step(model: Model) -> None:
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


def lend_graph_to_tensorboard(model: Model, graph: tf.Graph) -> None:
    """Up to Keras 3.0, TensorBoard wants the graph of Keras' own step, which may not have run."""
    unguarded = model.train_function if is_keras3(model) else model.train_tf_function
    is_traceable = hasattr(unguarded, "python_function")
    if is_traceable and not hasattr(unguarded, "_concrete_variable_creation_fn"):
        # It stays until the function makes its own trace.
        unguarded._concrete_variable_creation_fn = SimpleNamespace(graph=graph)


def batches_of(model: Model, mode: str, source: Any, count: int) -> Iterator[Any]:
    """Yields and counts the `count` batches of one call of `model.{mode}_function(source)`."""
    if is_keras3(model):
        # `predict` has already taken its batches; the others pass an iterator.
        yield from map(_as_tensors, itertools.islice(source, count))
        return
    for _ in range(count):
        yield source.get_next()
        getattr(model, f"_{mode}_counter").assign_add(1, read_value=False)


def traced_spec(model: Model, source: Any) -> Nest:
    """Returns the specs that Keras 2 traces a step with. Keras 3 uses each batch's own shapes."""
    return None if is_keras3(model) else getattr(source, "element_spec", None)


def _as_tensors(batch: Nest) -> Any:
    """`*_on_batch` passes arrays as they are. An absent input comes as an empty `Optional`."""
    leaves = tf.nest.flatten(batch)
    if all(leaf is None or isinstance(leaf, tf.Tensor) for leaf in leaves):
        return batch
    present = [None if isinstance(it, tf.experimental.Optional) else as_tensor(it) for it in leaves]
    return tf.nest.pack_sequence_as(batch, present)


def logs_across_replicas(model: Model) -> Callable[[list[Nest], Sequence[bool]], Nest]:
    """Returns what joins a step's logs from this worker's replicas, as Keras would.

    That function also takes, for each flat entry, whether it is a metric's running result.
    """

    def mean(logs: list[Nest], _running: object = None) -> Nest:
        return tf.nest.map_structure(lambda *values: sum(values) / len(values), *logs)

    if is_keras3(model):
        return mean
    training = import_module(f"{keras_of(model).__name__}.src.engine.training")
    strategy, method = model.distribute_strategy, model.distribute_reduction_method
    metric_results = tf.function(model.get_metrics_result)

    @tf.function(autograph=False)
    def reduced(values: list[list[tf.Tensor]]) -> list[tf.Tensor]:
        return training.reduce_per_replica(per_replica(values), strategy, method)

    def join(logs: list[Nest], running: Sequence[bool]) -> Nest:
        # A metric's result here covers one replica's samples. Whatever else a step returns is
        # reduced by the model's `distribute_reduction_method`, which by default is a sum.
        joined = tf.nest.flatten(mean(logs))
        if plain := [position for position, is_running in enumerate(running) if not is_running]:
            values = [[flat[position] for position in plain] for flat in map(tf.nest.flatten, logs)]
            for position, value in zip(plain, reduced(values), strict=True):
                joined[position] = value
        result = tf.nest.pack_sequence_as(logs[0], joined)
        is_metric = tf.nest.pack_sequence_as(logs[0], list(running))
        return result | {name: it for name, it in metric_results().items() if is_metric.get(name)}

    return join


def any_input_size(model: Model) -> AbstractContextManager[None]:
    """Lets the model, and the models in it, be called on images of another size than declared.

    Their layers still check what they are given, so a `Dense` after a `Flatten` objects.
    """
    parts = (it for lay in layers_of(model) for it in (lay, getattr(lay, "_functional", None)))
    nested = (part for part in parts if isinstance(part, keras_of(model).Model))
    return all_of(patched(part, "_manual_input_spec", None) for part in nested)
