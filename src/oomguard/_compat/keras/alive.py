"""Finding the Keras models, layers and metrics that a process still holds."""

import gc
import re
import sys

import tensorflow as tf

from oomguard._compat.interfaces import imported_kerases
from oomguard._compat.keras import optimizers
from oomguard._compat.keras.models import layers_of, optimizers_of, weights_of
from oomguard._compat.tensorflow.host import size_in_bytes
from oomguard._types import Model


def live_models() -> list[Model]:
    """Returns those that are not part of another, even if they only await Python's collector."""
    classes = tuple(keras.Model for keras in imported_kerases())
    found = [item for item in gc.get_objects() if issubclass(type(item), classes)]
    # A model whose constructor has failed may lack the attributes that list its layers.
    whole = [
        model for model in found if vars(model).keys() & {"_layers", "_self_tracked_trackables"}
    ]
    nested = {id(layer) for model in whole for layer in layers_of(model) if layer is not model}
    nested |= {id(vars(model).get("_functional")) for model in whole}  # A Sequential's own graph
    return [model for model in whole if id(model) not in nested]


def unmarked_metric_variables() -> set[int]:
    """Returns the ids of those that Keras 3.0 to 3.6 leave without their `aggregation`."""
    keras = sys.modules.get("keras")
    if not (keras and re.match(r"3\.[0-6]\.", keras.__version__)):
        return set()
    metrics = (item for item in gc.get_objects() if issubclass(type(item), keras.metrics.Metric))
    variables = (it for metric in metrics for it in vars(metric).get("_variables", ()))
    return {id(optimizers.raw(variable)) for variable in variables}


def recurrent_states() -> list[tf.Variable]:
    """Returns the states of stateful recurrent layers, which Keras 2 marks as trainable."""
    classes = tuple(keras.layers.RNN for keras in imported_kerases())
    layers = (item for item in gc.get_objects() if issubclass(type(item), classes))
    states = tf.nest.flatten([vars(layer).get("_states") for layer in layers])
    return [state for state in states if isinstance(state, tf.Variable)]


def variable_sizes(model: Model) -> dict[int, int]:
    """Returns the bytes of each weight and optimizer slot by its identity, as models share them."""
    leaves = (layer for layer in layers_of(model) if not hasattr(layer, "layers"))
    weights = [weight for layer in leaves for weight in weights_of(layer)]
    slots = [slot for it in optimizers_of(model) for slot in optimizers.state_of(it)]
    variables = (*map(optimizers.raw, weights), *slots)
    return {id(it): size_in_bytes(it) for it in variables if it is not None}
