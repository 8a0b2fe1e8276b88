"""Making a piece's loss count for exactly its part of the batch's.

Pieces are averaged by their share of the samples. That is right for a plain mean, for activity
regularisers and, since shares add up to one, for weight regularisers. Every other loss is
multiplied, as Keras returns it, by what makes the same average right for it too. Gradients, loss
metrics and whatever a custom step makes of the loss then all come out as for the whole batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.keras.losses import (
    LossTerm,
    noting_added_losses,
    rescaled_losses,
    reweighted_means,
)
from oomguard._compat.keras.optimizers import shrunk_loss_scales
from oomguard._compat.keras.version import is_keras3
from oomguard._execution.step import Step

WEIGHTS_SPEC = tf.TensorSpec([None], tf.float32)


def piece_weights(share: float = 1, totals: Any = (), *, summed: bool = False) -> tf.Tensor:
    """Packs what a piece must know of its batch. The defaults are for a batch in one piece.

    Args:
        share: The piece's share of the samples.
        totals: For each of `Weighing.divisors`, its sum over the batch. A whole batch needs none.
        summed: Whether a loss that the user reduces is a sum over samples, not a mean.
    """
    return tf.constant(np.array([share, summed, *totals], np.float32))


class Weighing:
    """Applies `piece_weights` during one call or trace of a step, and notes what it saw.

    Attributes:
        divisors: The piece's part of what each loss divides by, where that is not its samples.
        doubts: What it met that it cannot weigh exactly.
        averaged_metrics: The metrics that take one number for a whole piece.
        has_opaque_loss: Whether a Keras loss was reduced by the user's own code.
        prescaled: The optimizers whose gradients already carry the share.
        holds_constant_scale: Whether a loss scale was still its initial value, not yet a variable.
    """

    def __init__(self, step: Step, weights: tf.Tensor, tensors: list[Any], usual_size: int) -> None:
        self._step, self._weights, self._tensors = step, weights, tensors
        self._usual_size = usual_size
        self._share = weights[0]
        self._graph = tf.compat.v1.get_default_graph()
        self.divisors: list[tf.Tensor] = []
        self.doubts: list[str] = []
        self.averaged_metrics: list[str] = []
        self.has_opaque_loss = self.holds_constant_scale = False
        self.prescaled: set[int] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        step = self._step
        with (
            rescaled_losses(step.keras, self._rescale),
            noting_added_losses(step.keras, self._doubt_added_loss),
            reweighted_means(step.keras, [*step.metrics(), *step.loss_meters()], self._reweigh),
            shrunk_loss_scales(step.optimizers, self._shrink),
        ):
            yield
        self._tensors = []  # An eager step's would keep its batch alive.

    def _is_nested(self) -> bool:
        # A nested `tf.function` keeps its trace, and must not keep our tensors in it.
        return tf.compat.v1.get_default_graph() is not self._graph

    def _rescale(self, term: LossTerm, loss: tf.Tensor) -> tf.Tensor:
        if self._is_nested():
            self.doubts.append(f"the loss `{term.name}` is computed inside a nested function")
            return loss
        if not term.per_sample:
            self.doubts.append(f"the loss `{term.name}` may depend on the rest of the batch")

        if term.reduction == "sum":
            return _times(loss, 1 / self._share)
        if term.reduction == "none" and self._step.is_stock:
            # Keras differentiates the values' sum, but logs their mean.
            return loss + _times(loss - tf.stop_gradient(loss), 1 / self._share - 1)
        if term.reduction != "mean":
            self.has_opaque_loss = True
            return _times(loss, tf.where(self._weights[1] > 0, 1 / self._share, 1.0))

        dense = all(isinstance(tensor, tf.Tensor) for tensor in self._tensors)
        if term.weight is None and term.per_sample and dense:
            return loss
        divisor = tf.cast(term.count() if term.weight is None else term.weight, tf.float32)
        position = 2 + len(self.divisors)
        total = tf.reduce_sum(self._weights[position : position + 1])  # 0 if none was given.
        self.divisors.append(tf.stop_gradient(divisor))
        factor = tf.math.divide_no_nan(self.divisors[-1], total * self._share)
        return _times(loss, tf.where(total == 0, 1.0, factor))

    def _doubt_added_loss(self, layer: str) -> None:
        self.doubts.append(f"the loss that `{layer}` adds is taken to be a mean over samples")

    def _reweigh(self, metric: Any, values: Any, weight: Any) -> Any:
        if self._is_nested() or not isinstance(values, tf.Tensor):
            return weight
        if values.shape.rank != 0:
            if weight is not None and _is_among(metric, self._step.loss_meters()):
                return tf.cast(weight, tf.float32) / self._share
            return weight
        if weight is not None:
            return weight
        if _is_among(metric, self._step.output_meters()):
            size = tf.round(tf.cast(tf.shape(self._tensors[0])[0], tf.float32) / self._share)
            return self._share * tf.where(size == self._usual_size, size, 1.0)
        self.averaged_metrics.append(metric.name)
        return self._share

    def _shrink(self, optimizer: Any, scaled_loss: tf.Tensor) -> tf.Tensor:
        # Ahead of the backward pass, so that float16 overflows no sooner than for the whole batch.
        if self._is_nested():
            return scaled_loss
        self.prescaled.add(id(optimizer))
        self.holds_constant_scale |= is_keras3(optimizer) and not optimizer.built
        return _times(scaled_loss, self._share)


def _times(loss: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return loss * tf.cast(factor, loss.dtype)


def _is_among(metric: Any, metrics: Any) -> bool:
    return any(metric is other for other in metrics)
