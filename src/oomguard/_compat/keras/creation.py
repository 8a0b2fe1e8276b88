"""Stepping in where Keras creates a weight or a slot, while only its size is known."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from types import ModuleType
from typing import Any

import tensorflow as tf

from oomguard._compat.keras.optimizers import raw
from oomguard._compat.tensorflow.host import HOST, size_in_bytes
from oomguard._patching import wrapped
from oomguard._types import Function

Creator = Callable[[int, Callable[[], tf.Variable]], object]
"""Is given the bytes of a new variable, and the function that creates it, which it must call."""


def around_each_new_variable(keras: ModuleType, creator: Creator, patches: ExitStack) -> None:
    """Has `creator` make every variable of a layer or an optimizer, until `patches` is closed."""

    def wrap(owner: type, name: str, describe: Function) -> None:
        signature = inspect.signature(getattr(owner, name))

        def method(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            # Another creator means a strategy, a trace or an estimate, which place it themselves.
            has_creator = tf.compat.v1.get_default_graph()._variable_creator_stack
            if has_creator or not tf.executing_eagerly():
                return original(*args, **kwargs)
            made = []

            def create() -> tf.Variable:
                made.append(original(*args, **kwargs))
                return raw(args[0] if made[0] is None else made[0])

            creator(_bytes_of(*describe(**signature.bind(*args, **kwargs).arguments)), create)
            return made[0]

        patches.enter_context(wrapped(owner, name, method))

    if hasattr(getattr(keras, "Variable", None), "_initialize_with_initializer"):
        wrap(
            keras.Variable,
            "_initialize_with_initializer",
            lambda self, **_: (self._shape, self.dtype),
        )
    elif not hasattr(keras, "ops"):
        wrap(keras.layers.Layer, "add_weight", lambda shape=None, dtype=None, **_: (shape, dtype))
        wrap(keras.optimizers.Optimizer, "add_variable_from_reference", _like_its_weight)


def assign_on_cpu(keras: ModuleType, patches: ExitStack) -> None:
    """Stops Keras 3 from sending a new value through the GPU, for a variable on the CPU."""
    if not hasattr(keras, "ops"):
        return

    def assign(original: Function, self: Any, value: Any) -> Any:
        stays = "CPU" in (getattr(self._value, "device", None) or "") and tf.executing_eagerly()
        with tf.device(HOST) if stays else nullcontext():
            return original(self, value)

    patches.enter_context(wrapped(keras.Variable, "assign", assign))


def _like_its_weight(model_variable: tf.Variable, shape: Any = None, **_: Any) -> tuple[Any, Any]:
    return model_variable.shape if shape is None else shape, model_variable.dtype


def _bytes_of(shape: Any, dtype: Any) -> int:
    """Returns a variable's, or 0 for a type that only Keras knows, such as `int4`."""
    try:
        return size_in_bytes(tf.TensorSpec(() if shape is None else shape, dtype or "float32"))
    except TypeError:
        return 0
