"""Loss scale factors, which make a micro-batch's loss count for exactly its part of the batch's.

Micro-batches are averaged by their share of the samples. That is right for a plain mean, for
activity regularisers and, since shares add up to one, for weight regularisers. Every other loss is
multiplied, as Keras returns it, by the factor that makes the same average right for it too.
Gradients, loss metrics and whatever a custom step makes of the loss then match the whole batch's.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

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
from oomguard._messages import Caveat, caveat
from oomguard._types import AnyTensor, Metric, Optimizer

FACTORS_SPEC = tf.TensorSpec([None], tf.float32)


def loss_factors(
    share: float = 1, totals: Iterable[float] = (), *, summed: bool = False
) -> tf.Tensor:
    """Packs what a micro-batch must know of its batch. The defaults are for a whole batch.

    Args:
        share: The micro-batch's share of the samples.
        totals: For each of `Rescaling.divisors`, its sum over the batch. A whole batch needs none.
        summed: Whether a loss that the user reduces is a sum over samples, not a mean.
    """
    return tf.constant(np.array([share, summed, *totals], np.float32))


class Rescaling:
    """Applies `loss_factors` during one call or trace of a step, and notes what it saw.

    Attributes:
        divisors: The micro-batch's part of what each loss divides by, unless that is its size.
        caveats: What it met that it cannot rescale exactly.
        own_losses: The names of the losses that are not known to judge each sample alone.
        averaged_metrics: The metrics that take one number for a whole micro-batch.
        has_opaque_loss: Whether a Keras loss was reduced by the user's own code.
        prescaled: The optimizers whose gradients already carry the share.
        holds_constant_scale: Whether a loss scale was still its initial value, not yet a variable.
    """

    def __init__(
        self, step: Step, factors: tf.Tensor, tensors: list[AnyTensor], usual_size: int
    ) -> None:
        self._step, self._factors, self._tensors = step, factors, tensors
        self._usual_size = usual_size
        self._share = factors[0]
        self._graph = tf.compat.v1.get_default_graph()
        self.divisors: list[tf.Tensor] = []
        self.caveats: list[Caveat] = []
        self.own_losses: list[str] = []
        self.averaged_metrics: list[str] = []
        self.has_opaque_loss = self.holds_constant_scale = False
        self.prescaled: set[int] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        step = self._step
        with (
            rescaled_losses(step.keras, self._rescale, self._note_unseen_loss),
            noting_added_losses(step.keras, self._note_added_loss),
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
            self.caveats.append(
                caveat("unseen-loss", name=term.name, reason="it is in a nested function")
            )
            return loss
        if not term.per_sample:
            self.own_losses.append(term.name)
            self.caveats.append(caveat("own-loss", name=term.name))

        if term.reduction == "sum":
            return times(loss, 1 / self._share)
        if term.reduction == "none" and self._step.is_built_in:
            # Keras differentiates the values' sum, but logs their mean.
            return loss + times(loss - tf.stop_gradient(loss), 1 / self._share - 1)
        if term.reduction != "mean":
            self.has_opaque_loss = True
            return times(loss, tf.where(self._factors[1] > 0, 1 / self._share, 1.0))

        dense = all(isinstance(tensor, tf.Tensor) for tensor in self._tensors)
        if term.weight is None and term.per_sample and dense:
            return loss
        divisor = tf.cast(term.count() if term.weight is None else term.weight, tf.float32)
        position = 2 + len(self.divisors)
        total = tf.reduce_sum(self._factors[position : position + 1])  # 0 if none was given.
        self.divisors.append(tf.stop_gradient(divisor))
        factor = tf.math.divide_no_nan(self.divisors[-1], total * self._share)
        return times(loss, tf.where(total == 0, 1.0, factor))

    def _note_added_loss(self, layer: str) -> None:
        self.caveats.append(caveat("added-loss", name=layer))

    def _note_unseen_loss(self, name: str) -> None:
        self.own_losses.append(name)
        reason = "it does not reduce its values in a way that is known for this Keras"
        self.caveats.append(caveat("unseen-loss", name=name, reason=reason))

    def _reweigh(self, metric: Metric, values: AnyTensor, weight: AnyTensor) -> AnyTensor:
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

    def _shrink(self, optimizer: Optimizer, scaled_loss: tf.Tensor) -> tf.Tensor:
        # Ahead of the backward pass, so that float16 overflows no sooner than for the whole batch.
        if self._is_nested():
            return scaled_loss
        self.prescaled.add(id(optimizer))
        self.holds_constant_scale |= is_keras3(optimizer) and not optimizer.built
        return times(scaled_loss, self._share)


def times(tensor: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return tensor * tf.cast(factor, tensor.dtype)


def _is_among(metric: Metric, metrics: Iterable[Metric]) -> bool:
    return any(metric is other for other in metrics)
