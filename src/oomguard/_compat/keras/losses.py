"""Seeing how Keras reduces each loss and each scalar metric over a batch."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import tensorflow as tf

from oomguard._compat.keras.version import is_from_keras
from oomguard._patching import intercepted
from oomguard._types import AnyTensor, Function, Layer, Loss, Metric, Variable

# The private function through which a loss's values pass: Keras 2's, then Keras 3's.
_REDUCERS = (("utils.losses_utils", "apply_valid_mask"), ("losses.loss", "reduce_weighted_values"))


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
    keras: ModuleType,
    rescale: Callable[[LossTerm, tf.Tensor], tf.Tensor],
    note_unseen: Callable[[str], None],
) -> Iterator[None]:
    """Replaces the result of each loss called in the block with `rescale(term, result)`.

    A loss whose reduction could not be watched is left as it is, and named to `note_unseen`.
    """
    # For each loss now being called, what it gave Keras to reduce. Losses can call losses.
    calls: list[list[Any]] = []

    def call(original: Function, loss: Loss, *args: Any, **kwargs: Any) -> Any:
        calls.append([])
        try:
            result = original(loss, *args, **kwargs)
        finally:
            seen = calls.pop()
        if calls:
            return result
        if not seen:
            note_unseen(loss.name)
        return rescale(_describe(loss, *seen), result) if seen else result

    def reduce(
        original: Function,
        values: AnyTensor,
        sample_weight: AnyTensor = None,
        mask: AnyTensor = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if calls:
            calls[-1][:] = values, sample_weight, mask
        return original(values, sample_weight, mask, *args, **kwargs)

    def weigh(
        original: Function, values: AnyTensor, weight: Variable, mask: AnyTensor, *args: Any
    ) -> Any:
        weights = reduce(original, values, weight, mask, *args)
        if mask is None or not isinstance(mask, tf.Tensor):
            return weights
        # Keras 2 divides by the mask's total, which one micro-batch alone can make zero.
        return tf.where(tf.reduce_any(tf.cast(mask, tf.bool)), weights, tf.zeros_like(weights))

    is_keras3 = hasattr(keras, "ops")
    home, name = _REDUCERS[is_keras3]
    module = sys.modules.get(f"{keras.__name__}.src.{home}")
    with ExitStack() as stack:
        stack.enter_context(intercepted(keras.losses.Loss, "__call__", call))
        if hasattr(module, name):
            stack.enter_context(intercepted(module, name, reduce if is_keras3 else weigh))
        yield


def _describe(loss: Loss, values: AnyTensor, sample_weight: AnyTensor, mask: AnyTensor) -> LossTerm:
    function = getattr(loss, "fn", type(loss))
    name = getattr(function, "__name__", loss.name)
    # A wrapped function's options are private. If they cannot be read, any axis may be meant.
    options = getattr(loss, "_fn_kwargs", {"axis": 0} if hasattr(loss, "fn") else {})
    axis = options.get("axis", -1)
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

    def add_loss(original: Function, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        # Keras 2 makes a layer of a functional model's `add_loss`.
        if not is_from_keras(type(layer)) or type(layer).__name__ == "AddLoss":
            note(layer.name)
        return original(layer, *args, **kwargs)

    return intercepted(keras.layers.Layer, "add_loss", add_loss)


def metrics_of_users(metrics: Sequence[Metric]) -> Iterator[str]:
    """Yields the name of each metric whose class or function is not Keras' own."""
    for metric in metrics:
        if not (is_from_keras(type(metric)) and is_from_keras(getattr(metric, "_fn", metric))):
            yield metric.name
        elif type(metric).__name__ == "CompileMetrics":
            yield from metrics_of_users(metric.metrics)


@contextmanager
def reweighted_means(
    keras: ModuleType, metrics: Sequence[Metric], reweigh: Callable[[Any, Any, Any], Any]
) -> Iterator[None]:
    """Replaces the weight of each update to a `Mean` with `reweigh(metric, values, weight)`.

    Keras 2 binds `update_state` to each instance, so there only `metrics` can be reached, and
    the subclasses that go through `super()`.
    """

    def update(
        original: Function, metric: Metric, values: AnyTensor, sample_weight: AnyTensor = None
    ) -> Any:
        return original(metric, values, reweigh(metric, values, sample_weight))

    def bound_update(metric: Metric) -> Function:
        return lambda original, values, sample_weight=None: original(
            values, reweigh(metric, values, sample_weight)
        )

    with ExitStack() as stack:
        stack.enter_context(intercepted(keras.metrics.Mean, "update_state", update))
        for metric in {id(metric): metric for metric in metrics}.values():
            if type(metric) is keras.metrics.Mean and "update_state" in vars(metric):
                stack.enter_context(intercepted(metric, "update_state", bound_update(metric)))
        yield
