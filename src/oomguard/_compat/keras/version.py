"""Which Keras is in use: Keras 3, Keras 2 (with TensorFlow 2.15), or Keras 2 as `tf_keras`."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_PACKAGES = ("keras", "tf_keras")


def keras_of(instance: object) -> ModuleType:
    """Returns the Keras package of a model, layer or optimizer. Two can share a process."""
    for ancestor in type(instance).__mro__:
        package = ancestor.__module__.partition(".")[0]
        if package in _PACKAGES:
            return import_module(package)
    return keras


def is_from_keras(definition: object) -> bool:
    """Whether a class or function is Keras' own, as opposed to a user's subclass or override."""
    return getattr(definition, "__module__", "").partition(".")[0] in _PACKAGES


def is_keras3(instance: object) -> bool:
    return hasattr(keras_of(instance), "ops")


# `transformers` sets this variable even on TensorFlow 2.15 with no `tf_keras`, breaking `tf.keras`.
_wants_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
keras: Any = import_module("tf_keras" if _wants_legacy and find_spec("tf_keras") else "keras")
"""The package to use where there is no model to take it from."""
