"""The parts of Keras that sizing a model touches."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from importlib import import_module
from types import ModuleType
from typing import Any

import tensorflow as tf

from oomguard._compat.keras.version import is_from_keras, keras, keras_of
from oomguard._patching import intercepted
from oomguard._types import Loss, Model

# Layer-name counters, seed generators and the like, by module. Only some exist in each Keras.
_GLOBALS = {
    "backend.common.global_state": ["GLOBAL_STATE_TRACKER"],
    "backend": ["PER_GRAPH_OBJECT_NAME_UIDS", "OBSERVED_NAMES", "_SEED_GENERATOR"],
    "mixed_precision.policy": ["_global_policy"],
}


def global_state() -> list[tuple[object, str]]:
    """Returns the module attributes that building a model changes."""
    return [
        (module, name)
        for package in ("keras", "tf_keras")
        for path, names in _GLOBALS.items()
        for name in names
        if hasattr(module := sys.modules.get(f"{package}.src.{path}"), name)
    ]


def is_keras_object(instance: object) -> bool:
    return any(map(is_from_keras, type(instance).__mro__))


def is_model(instance: object) -> bool:
    return is_keras_object(instance) and isinstance(instance, keras_of(instance).Model)


def declared_inputs(model: Model) -> Any:
    """Returns the inputs that a functional or sequential model was built for, or None."""
    functional = getattr(model, "_functional", None) or model
    for name in ("_inputs_struct", "_nested_inputs"):
        inputs = vars(functional).get(name)
        if inputs is not None:
            specs = tf.nest.map_structure(lambda it: tf.TensorSpec(it.shape, it.dtype), inputs)
            return specs[0] if isinstance(specs, list) and len(specs) == 1 else specs
    # A subclassed model that was loaded from a file remembers the shape it was built for.
    shape = (model.get_build_config() or {}).get("input_shape") or ()
    is_one_shape = shape and all(isinstance(size, int | None) for size in shape)
    return tf.TensorSpec([None, *shape[1:]]) if is_one_shape else None


def loss_name(loss: Loss) -> str:
    """Returns a lower-case name for a loss given as a string, a function or an object."""
    return (
        loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    ).lower()


def custom_objects_of(modules: Iterable[ModuleType]) -> AbstractContextManager[object]:
    """Lets a saved model use the classes and functions of `modules`, registered or not."""
    found = {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if callable(value) and not is_from_keras(value)
    }
    return keras.utils.custom_object_scope(found)


def model_from_archive(configuration: dict[str, Any]) -> Any:
    """Rebuilds and compiles the model that a `.keras` file's `config.json` describes."""
    serialization = import_module(f"{keras.__name__}.src.saving.serialization_lib")
    with serialization.SafeModeScope(True), serialization.ObjectSharingScope():
        return serialization.deserialize_keras_object(configuration)


def model_from_hdf5(file: Any) -> Any:
    """Rebuilds and compiles the model that an open `.h5` file describes, reading no weights."""
    serialization = import_module(f"{keras.__name__}.src.saving.serialization_lib")
    home = (
        "legacy.saving.legacy_h5_format" if hasattr(keras, "ops") else "saving.legacy.hdf5_format"
    )
    loader = import_module(f"{keras.__name__}.src.{home}")
    # Keras 2 applies its safe mode to this format only when told to.
    with (
        serialization.SafeModeScope(True),
        intercepted(loader, "load_weights_from_hdf5_group", lambda *_, **__: None),
    ):
        return loader.load_model_from_hdf5(file)


def compiles_with_xla(model: Model) -> bool:
    return getattr(model, "jit_compile", None) is True and not model.run_eagerly
