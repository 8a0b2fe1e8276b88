"""Checking that BatchNorm and random layers are all that tell micro-batches from their batch.

Those two make any two runs differ, and so hide whatever else mixes samples. A trial builds the
model in a graph of its own, where both are constant, and compares a micro-batch with its halves.
It does so early and late in the run, since a model may begin to mix samples after a warm-up.
"""

from itertools import product
from typing import Any

import tensorflow as tf

from oomguard._compat.tensorflow import estimator as private
from oomguard._integrations.tf1.attempt import Attempt
from oomguard._types import Function

v1 = tf.compat.v1

# A draw of nearly 1 keeps every unit, at any rate of dropout. The others show both sides of a coin.
_DRAWS = (0.99, 0.5, 0.01)
_STEPS = (0, 1 << 30)


class Trial(Attempt):
    """Trains and saves nothing. It returns if the model passes, and else raises `InexactError`."""

    def train(self, input_fn: Function, hooks: list[Any], **arguments: Any) -> None:
        with tf.Graph().as_default():
            step, later = v1.train.create_global_step(), v1.placeholder(tf.int64, [])
            advance = step.assign(later)
            features, labels, input_hooks = private.input_of(self._estimator, input_fn)
            draw = v1.placeholder_with_default(0.0, [])  # Without one, weights start at random.

            def constant(drawn: tf.Tensor) -> tf.Tensor:
                return tf.where(draw > 0, tf.cast(draw, drawn.dtype), drawn)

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
                feeds = dict(zip(self._held, values, strict=True))
                assert self._accumulation
                (_, size), *_ = self._bounds(int(max(sizes)))
                for at, value in product(_STEPS, _DRAWS):
                    session.run(advance, {later: at})
                    given = feeds | {draw: value}
                    self._check_exactness(self._accumulation, session.run, given, size)
                    self._refuse_if_inexact()
