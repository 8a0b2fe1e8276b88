"""What TensorFlow's registry of gradient functions keeps alive."""

import inspect
from collections.abc import Collection

from tensorflow.python.framework import ops


def registered_gradients() -> set[str]:
    return set(ops.gradient_registry.list())


def forget_gradients(keeping: Collection[str]) -> None:
    """Frees a discarded trace, which each `tf.custom_gradient` in it would keep alive."""
    registry = ops.gradient_registry._registry
    for name in registry.keys() - keeping:
        del registry[name]


def forget_all_reduce_gradients(keeping: Collection[str]) -> None:
    """Frees the weights of dead Keras 2 models.

    Each traced update registers a custom gradient for its all-reduce. Nothing uses it and nothing
    removes it, and it refers to the whole step's graph and so to the variables.
    """
    registry = ops.gradient_registry._registry
    for name in registry.keys() - keeping:
        function = registry[name]["type"]
        for inner in ("tape_grad_fn", "grad_fn"):
            cells = (
                inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
            )
            function = cells.get(inner)
        if getattr(function, "__qualname__", "").startswith("ReplicaContextBase.all_reduce."):
            del registry[name]
