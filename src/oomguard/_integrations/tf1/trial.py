"""Checking that BatchNorm and random layers are all that tell micro-batches from their batch.

Those two make any two runs differ, and so hide whatever else mixes samples. A trial builds the
model in a graph of its own, where both are constant, and compares a micro-batch with its halves.
"""

from typing import Any

import tensorflow as tf

from oomguard._compat.tensorflow import estimator as private
from oomguard._integrations.tf1.attempt import Attempt
from oomguard._types import Function

v1 = tf.compat.v1

# A uniform draw of nearly 1 keeps every unit, at any rate of dropout.
_EVERY_DRAW = 0.99


class Trial(Attempt):
    """Trains and saves nothing. It returns if the model passes, and else raises `InexactError`."""

    def train(self, input_fn: Function, hooks: list[Any], **arguments: Any) -> None:
        with tf.Graph().as_default():
            v1.train.create_global_step()
            features, labels, input_hooks = private.input_of(self._estimator, input_fn)
            is_on = v1.placeholder_with_default(False, [])  # The weights start at random.

            def constant(drawn: tf.Tensor) -> tf.Tensor:
                return tf.where(is_on, tf.cast(_EVERY_DRAW, drawn.dtype), drawn)

            with private.draws_through(constant), private.constant_batch_statistics():
                mode, config = tf.estimator.ModeKeys.TRAIN, self._estimator.config
                spec = self._call_model(self._estimator.model_fn, features, labels, mode, config)
            self._is_comparable = True
            options = private.session_config_of(self._estimator)
            creator = v1.train.ChiefSessionCreator(spec.scaffold, config=options)
            with v1.train.MonitoredSession(creator, input_hooks) as session:
                self.stage = "step"
                values, sizes = session.run((self._held, self.batch.lengths))
                self._compare_with_first_attempt(values)
                feeds = {is_on: True, **dict(zip(self._held, values, strict=True))}
                assert self._accumulation
                (_, size), *_ = self._bounds(int(max(sizes)))
                self._check_exactness(self._accumulation, session.run, feeds, size)
        self._refuse_if_inexact()
