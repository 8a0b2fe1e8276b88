"""Seeing how Keras reduces each loss and each scalar metric over a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import tensorflow as tf

from oomguard._compat.keras.version import is_from_keras
from oomguard._patching import intercepted


@dataclass(frozen=True)
class LossTerm:
    """One call of a `keras.losses.Loss`.

    Attributes:
        name: The loss, for messages.
        per_sample: Whether it is known to judge each sample on its own.
        reduction: What Keras did with the values. "opaque" if the loss had reduced them itself.
        count: How many values there were.
        weight: What a mean divides by, where that is not `count`: a mask's or weights' total.
    """

    name: str
    per_sample: bool
    reduction: Literal["mean", "sum", "none", "opaque"]
    count: Callable[[], tf.Tensor]
    weight: tf.Tensor | None


@contextmanager
def rescaled_losses(
    keras: ModuleType, rescale: Callable[[LossTerm, tf.Tensor], tf.Tensor]
) -> Iterator[None]:
    """Replaces the result of each loss called in the block with `rescale(term, result)`."""
    # For each loss now being called, what it gave Keras to reduce. Losses can call losses.
    calls: list[list[Any]] = []

    def call(original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append([])
        try:
            result = original(loss, *args, **kwargs)
        finally:
            seen = calls.pop()
        return result if calls or not seen else rescale(_describe(loss, *seen), result)

    def reduce(
        original: Callable[..., Any],
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if calls:
            calls[-1][:] = values, sample_weight, mask
        return original(values, sample_weight, mask, *args, **kwargs)

    def weigh(original: Callable[..., Any], values: Any, weight: Any, mask: Any, *args: Any) -> Any:
        weights = reduce(original, values, weight, mask, *args)
        if mask is None or not isinstance(mask, tf.Tensor):
            return weights
        # Keras 2 divides by the mask's total, which can be zero in a piece of a healthy batch.
        return tf.where(tf.reduce_any(tf.cast(mask, tf.bool)), weights, tf.zeros_like(weights))

    if hasattr(keras, "ops"):
        inner = intercepted(
            import_module("keras.src.losses.loss"), "reduce_weighted_values", reduce
        )
    else:
        utilities = import_module(f"{keras.__name__}.src.utils.losses_utils")
        inner = intercepted(utilities, "apply_valid_mask", weigh)
    with intercepted(keras.losses.Loss, "__call__", call), inner:
        yield


def _describe(loss: Any, values: Any, sample_weight: Any, mask: Any) -> LossTerm:
    function = getattr(loss, "fn", type(loss))
    name = getattr(function, "__name__", loss.name)
    axis = getattr(loss, "_fn_kwargs", {}).get("axis", -1)
    is_scalar = values.shape.rank == 0 if tf.is_tensor(values) else True
    # Circle loss compares each sample with the others.
    couples = is_scalar or name == "circle" or 0 in tf.nest.flatten(axis)
    per_sample = is_from_keras(function) and is_from_keras(type(loss)) and not couples

    weight = None
    reduction: Literal["mean", "sum", "none", "opaque"] = "mean"
    if is_scalar:
        reduction = "opaque"
    elif loss.reduction in ("sum", "none", None):
        reduction = loss.reduction or "none"
    elif loss.reduction == "mean_with_sample_weight":
        weight = _total(sample_weight, mask)
    else:
        weight = _total(mask)
    return LossTerm(name, per_sample, reduction, lambda: tf.size(values), weight)


def _total(*factors: Any) -> tf.Tensor | None:
    """Sums the product of those factors that are present, which may differ by a last axis of 1."""
    present = [tf.cast(factor, tf.float32) for factor in factors if factor is not None]
    if len(present) == 2:
        shorter, longer = sorted(present, key=lambda factor: factor.shape.rank)
        if shorter.shape.rank + 1 == longer.shape.rank and longer.shape[-1] == 1:
            shorter = shorter[..., None]
        return tf.reduce_sum(shorter * longer)
    return tf.reduce_sum(present[0]) if present else None


def noting_added_losses(
    keras: ModuleType, note: Callable[[str], None]
) -> AbstractContextManager[None]:
    """Calls `note(layer_name)` when a user's layer calls `add_loss` in the block."""

    def add_loss(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras 2 makes a layer of a functional model's `add_loss`.
        if not is_from_keras(type(layer)) or type(layer).__name__ == "AddLoss":
            note(layer.name)
        return original(layer, *args, **kwargs)

    return intercepted(keras.layers.Layer, "add_loss", add_loss)


def metrics_of_users(metrics: Sequence[Any]) -> Iterator[str]:
    """Yields the name of each metric whose class or function is not Keras' own."""
    for metric in metrics:
        if not (is_from_keras(type(metric)) and is_from_keras(getattr(metric, "_fn", metric))):
            yield metric.name
        elif type(metric).__name__ == "CompileMetrics":
            yield from metrics_of_users(metric.metrics)


@contextmanager
def reweighted_means(
    keras: ModuleType, metrics: Sequence[Any], reweigh: Callable[[Any, Any, Any], Any]
) -> Iterator[None]:
    """Replaces the weight of each update to a `Mean` with `reweigh(metric, values, weight)`.

    Keras 2 binds `update_state` to each instance, so there only `metrics` can be reached, and
    the subclasses that go through `super()`.
    """

    def update(
        original: Callable[..., Any], metric: Any, values: Any, sample_weight: Any = None
    ) -> Any:
        return original(metric, values, reweigh(metric, values, sample_weight))

    def bound_update(metric: Any) -> Callable[..., Any]:
        return lambda original, values, sample_weight=None: original(
            values, reweigh(metric, values, sample_weight)
        )

    with ExitStack() as stack:
        stack.enter_context(intercepted(keras.metrics.Mean, "update_state", update))
        for metric in {id(metric): metric for metric in metrics}.values():
            if type(metric) is keras.metrics.Mean and "update_state" in vars(metric):
                stack.enter_context(intercepted(metric, "update_state", bound_update(metric)))
        yield
