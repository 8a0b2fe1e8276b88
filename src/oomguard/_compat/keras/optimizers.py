"""Holding back an optimizer's update, and building its slots on their own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from oomguard._compat.keras.version import is_keras3
from oomguard._patching import intercepted


@dataclass(frozen=True)
class ApplyCall:
    """A call of an optimizer, less its gradients.

    Attributes:
        replay: Makes the call with the gradients given.
    """

    optimizer: Any
    variables: list[Any]
    replay: Callable[[Sequence[Any]], object]


@contextmanager
def held_updates(
    optimizers: Sequence[Any], hold: Callable[[ApplyCall, list[Any]], None]
) -> Iterator[None]:
    """Passes each update that the block asks of `optimizers` to `hold(call, gradients)` instead."""

    def hooks(optimizer: Any) -> dict[str, Callable[..., Any]]:
        # Horovod averages gradients as it computes them. That belongs with the update.
        reduce = getattr(optimizer, "_allreduce", None)
        reduce_later = False

        def allreduce(_: Callable[..., Any], gradients: Any, variables: Any) -> Any:
            nonlocal reduce_later
            reduce_later = True
            return gradients

        def apply_gradients(
            original: Callable[..., Any], grads_and_vars: Any, *a: Any, **k: Any
        ) -> Any:
            pairs = list(grads_and_vars)
            variables = [variable for _, variable in pairs]

            def replay(gradients: Sequence[Any]) -> None:
                if reduce and reduce_later:
                    gradients = reduce(list(gradients), variables)
                original(list(zip(gradients, variables, strict=True)), *a, **k)

            hold(ApplyCall(optimizer, variables, replay), [gradient for gradient, _ in pairs])
            return tf.no_op()

        def apply(
            original: Callable[..., Any], grads: Any, trainable_variables: Any = None
        ) -> None:
            variables = list(trainable_variables or optimizer._trainable_variables)
            hold(ApplyCall(optimizer, variables, lambda g: original(g, variables)), list(grads))

        return {"apply_gradients": apply_gradients, "apply": apply, "_allreduce": allreduce}

    with ExitStack() as stack:
        for optimizer in optimizers:
            for name, hook in hooks(optimizer).items():
                if hasattr(optimizer, name):
                    stack.enter_context(intercepted(optimizer, name, hook))
        yield


@contextmanager
def shrunk_loss_scales(
    optimizers: Sequence[Any], shrink: Callable[[Any, tf.Tensor], tf.Tensor]
) -> Iterator[None]:
    """Replaces each loss that a `LossScaleOptimizer` scales with `shrink(optimizer, scaled)`."""

    def hook(optimizer: Any) -> Callable[..., Any]:
        return lambda original, loss: shrink(optimizer, original(loss))

    with ExitStack() as stack:
        for optimizer in filter(scales_loss, optimizers):
            name = "scale_loss" if is_keras3(optimizer) else "get_scaled_loss"
            stack.enter_context(intercepted(optimizer, name, hook(optimizer)))
        yield


@contextmanager
def before_fused_updates(
    optimizers: Sequence[Any], notify: Callable[[tf.Variable], None]
) -> Iterator[None]:
    """Announces the writes of Keras 2's legacy optimizers, whose kernels call no `assign`."""

    def announce(
        original: Callable[..., Any], gradient: Any, weight: Any, *a: Any, **k: Any
    ) -> Any:
        optimizer = original.__self__  # type: ignore[attr-defined]
        for variable in (
            weight,
            *(optimizer.get_slot(weight, n) for n in optimizer.get_slot_names()),
        ):
            notify(raw(variable))
        return original(gradient, weight, *a, **k)

    with ExitStack() as stack:
        for outer in optimizers:
            optimizer = outer.inner_optimizer if scales_loss(outer) else outer
            for name in ("_resource_apply_dense", "_resource_apply_sparse_duplicate_indices"):
                if hasattr(optimizer, name):
                    stack.enter_context(intercepted(optimizer, name, announce))
        yield


def reduces_across_processes(optimizer: Any) -> bool:
    """Whether it is, or wraps, Horovod's `DistributedOptimizer`."""
    return hasattr(optimizer, "_allreduce")


def strategy_of(optimizer: Any) -> tf.distribute.Strategy | None:
    """Returns the strategy in whose scope the optimizer was made."""
    inner = optimizer.inner_optimizer if scales_loss(optimizer) else optimizer
    return getattr(inner, "_distribution_strategy", None)


def scales_loss(optimizer: Any) -> bool:
    return hasattr(optimizer, "inner_optimizer")


def is_built(optimizer: Any) -> bool:
    if is_keras3(optimizer) or not scales_loss(optimizer):
        return bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))
    return is_built(optimizer.inner_optimizer)


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Allocates the slots as the first update would, or leaves the optimizer as it was."""
    if is_built(optimizer):
        return
    parts = [optimizer, optimizer.inner_optimizer] if scales_loss(optimizer) else [optimizer]
    with ExitStack() as undo:
        for part in parts:
            undo.callback(_restorer(part))
        if is_keras3(optimizer):
            from keras.src.backend import name_scope

            with name_scope(optimizer.name, caller=optimizer):
                optimizer.build(list(variables))
            optimizer.built = True
        elif hasattr(optimizer, "build"):
            optimizer.build(list(variables))
        elif hasattr(parts[-1], "_create_all_weights"):
            parts[-1]._create_all_weights(variables)
        undo.pop_all()


def _restorer(optimizer: Any) -> Callable[[], None]:
    """Attribute tracking holds containers by identity, so each is refilled in place."""
    contents: dict[int, tuple[Any, Any]] = {}

    def note(value: Any) -> None:
        container = getattr(value, "__wrapped__", value) if isinstance(value, dict) else value
        kind: Any = next((k for k in (list, dict, set) if isinstance(container, k)), None)
        if kind and id(container) not in contents:
            contents[id(container)] = container, kind.copy(container)
            note(getattr(container, "__dict__", None))
            for member in container.values() if kind is dict else ():
                note(member)

    for owner in (optimizer, getattr(optimizer, "_tracker", optimizer)):
        note(vars(owner))

    def restore() -> None:
        for container, content in contents.values():
            # Past the wrappers' own methods, which would refuse a checkpoint after a deletion.
            kind = type(content)
            kind.clear(container)
            (kind.extend if kind is list else kind.update)(container, content)

    return restore


def state_of(optimizer: Any) -> list[tf.Variable]:
    """Returns the optimizer's slots and counters."""
    variables = optimizer.variables
    # Keras 2's list is also callable; the legacy optimizers have only the method.
    return [raw(variable) for variable in (variables() if callable(variables) else variables)]


def raw(variable: Any) -> tf.Variable:
    """Returns the `tf.Variable` behind a Keras 3 variable or a Keras 2 `AutoCastVariable`."""
    if not isinstance(variable, tf.Variable):
        return variable._value
    return getattr(variable, "_variable", variable)
