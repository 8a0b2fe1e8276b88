"""Logging each output's loss as plain Keras 3 does, from a trace that serves any batch size."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module

import tensorflow as tf

from oomguard._patching import intercepted
from oomguard._types import AnyTensor, Function, Metric


def weighing_like_keras(
    meters: Callable[[], Sequence[Metric]], batch: Sequence[AnyTensor], usual_size: int
) -> AbstractContextManager[None]:
    """Keras 3 weighs a batch in those `meters` by its static size, or by 1 if that is unknown.

    Only its first trace knows the size, so the weight is `usual_size` for such batches, and else 1.
    """

    def update(
        original: Function, metric: Metric, values: AnyTensor, sample_weight: AnyTensor = None
    ) -> object:
        if sample_weight is None and any(metric is meter for meter in meters()):
            sample_weight = tf.where(tf.shape(batch[0])[0] == usual_size, float(usual_size), 1.0)
        return original(metric, values, sample_weight)

    return intercepted(import_module("keras").metrics.Mean, "update_state", update)
