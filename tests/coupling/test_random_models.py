"""Seeded random models and losses, coupled and not. What is called exact must be."""

import random

import numpy as np
import pytest
import tensorflow as tf

from tests.support import losses
from tests.support.jobs import KERAS3, Job, arrays, hidden, keras, layers
from tests.support.partitioned import SAMPLES, checked_partition, growing, model_of

WIDTH = 8
# Keras 2 cannot apply the orthogonal one to a batch of unknown size.
PENALTY = keras.regularizers.OrthogonalRegularizer(1.0) if KERAS3 else "l2"


def count(h):
    return tf.shape(h)[0]


def flat_rows(h):
    return tf.reshape(tf.nn.softmax(tf.reshape(h, [-1, 2])), [-1, WIDTH])


def two_views(h):
    first, second = tf.split(tf.tanh(tf.concat([h, 2 * h], 0)), 2)
    return first * second


# Each keeps the shape (batch, WIDTH).
FUNCTIONS = [
    flat_rows,
    two_views,
    lambda h: h - tf.reduce_mean(h, 0),
    lambda h: h / (1 + tf.reduce_max(tf.abs(h))),
    lambda h: h - tf.stop_gradient(tf.reduce_min(h, 0)),
    lambda h: h + tf.nn.softmax(h, 0),
    lambda h: h + tf.roll(h, 1, 0),
    lambda h: h + tf.roll(h, 1, 1),
    lambda h: h + h[::-1],
    lambda h: h + h[:1],
    lambda h: h + tf.concat([h[1:], h[:1]], 0),
    lambda h: h + tf.pad(h[:-1], [[1, 0], [0, 0]]),
    lambda h: tf.cumsum(h, 0) / 10,
    lambda h: tf.cumsum(h, 1) / 4,
    lambda h: tf.sort(h, 0),
    lambda h: tf.sort(h, 1),
    lambda h: tf.gather(h, tf.argsort(h[:, 0])),
    lambda h: h + tf.gather(h, tf.range(count(h)) // 2),
    lambda h: (
        h * tf.gather_nd(h, tf.stack([tf.range(count(h)), tf.argmax(h, 1, tf.int32)], 1))[:, None]
    ),
    lambda h: h + tf.cast(tf.range(count(h)), h.dtype)[:, None] / 50,
    lambda h: h / tf.cast(count(h), h.dtype) * 10,
    lambda h: tf.transpose(tf.nn.softmax(tf.transpose(h), 0)),
    lambda h: tf.reshape(tf.transpose(h), [-1, WIDTH]),
    lambda h: tf.matmul(tf.nn.softmax(tf.matmul(h, h, transpose_b=True)), h),
    lambda h: tf.matmul(h, tf.matmul(h, h, transpose_a=True)) / 100,
    lambda h: tf.einsum("bi,bj->bij", h, h)[:, 0],
    lambda h: tf.reduce_mean(tf.reshape(tf.tile(h, [2, 1]), [2, -1, WIDTH]), 0),
    lambda h: tf.reduce_mean(tf.reshape(tf.tile(h, [2, 1]), [-1, 2, WIDTH]), 1),
    lambda h: h + tf.reduce_sum(tf.boolean_mask(h, h[:, 0] > 0), 0) / 20,
    lambda h: tf.scatter_nd(tf.where(h > 0), tf.boolean_mask(h, h > 0), tf.shape(h, tf.int64)),
    lambda h: tf.cond(tf.reduce_mean(h) > 0, lambda: 2 * h, lambda: -h),
    lambda h: tf.map_fn(tf.tanh, h),
    lambda h: tf.while_loop(lambda _: True, lambda it: [tf.tanh(it)], [h], maximum_iterations=2)[0],
    lambda h: tf.squeeze(h[:, None]),
]
LAYERS = [
    lambda h: layers.Dense(WIDTH, "gelu", activity_regularizer="l1")(h),
    lambda h: layers.Dense(WIDTH, activity_regularizer=PENALTY)(h),
    lambda h: layers.LayerNormalization()(h),
    lambda h: layers.BatchNormalization()(h),
    lambda h: layers.Attention()([h, h]),
    lambda h: layers.GRU(WIDTH)(layers.RepeatVector(2)(h)),
]
LOSSES = ["mse", "huber", keras.losses.LogCosh(reduction="sum"), *losses.OF_VECTORS, losses.dice]
METRICS = ["mae", losses.rmse, losses.correlation, lambda y, p: tf.reduce_max(p)]


class Apply(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, h):
        return tf.ensure_shape(self.function(h), [None, WIDTH])

    def compute_output_shape(self, shape):
        return shape


def random_body(seed, first):
    def body(inputs):
        choices, h = random.Random(seed), layers.Dense(WIDTH)(first(inputs))
        for _ in range(choices.randint(1, 3)):
            is_layer = choices.random() < 0.25
            new = choices.choice(LAYERS)(h) if is_layer else Apply(choices.choice(FUNCTIONS))(h)
            h = new + h if choices.random() < 0.3 else new
            h = layers.Dense(WIDTH, "tanh")(layers.Dense(256, "tanh")(h) if seed % 3 == 2 else h)
        return layers.Dense(WIDTH)(h)

    return body


def random_options(seed):
    choices = random.Random(-seed)
    return {"loss": choices.choice(LOSSES), "metrics": [choices.choice(METRICS)]}


def seeds(quick, total, also=()):
    sweep = pytest.mark.sweep
    always = {*range(quick), *also}
    return [pytest.param(seed, marks=() if seed in always else sweep) for seed in range(total)]


# Seeds 37 and 69 count a mask's rows in the phase that makes the mask, and in a later one.
@pytest.mark.parametrize("seed", seeds(6, 200, also=(37, 69)))
def test_a_partition_gives_the_whole_batchs_step(seed):
    model = model_of((4,), random_body(seed, layers.Dense(1024, "tanh")), **random_options(seed))
    order = np.random.default_rng(seed).permutation(SAMPLES) if seed % 2 else slice(None)
    x, y = growing(4, seed=seed)[order], np.abs(growing(WIDTH, seed=seed + 1))[order]

    assert checked_partition(model, x, y, count=(2, 3, 5, SAMPLES)[seed // 2 % 4])[1] == []


@pytest.mark.parametrize("seed", seeds(2, 10))
def test_a_capped_run_that_is_called_exact_is(seed, pool):
    def build():
        inputs = keras.Input((None, 4))
        body = random_body(seed, lambda x: layers.GlobalAveragePooling1D()(hidden(x)))
        model = keras.Model(inputs, body(inputs))
        model.compile(keras.optimizers.SGD(0.01), jit_compile=False, **random_options(seed))
        return model

    def data():
        x = arrays()["x"]
        x = x * np.linspace(0.5, 2, len(x), dtype="float32")[:, None, None]
        tf.random.set_seed(seed)
        return arrays(shuffle=bool(seed % 2)) | {"x": x, "y": np.abs(x[:, :2].reshape(-1, WIDTH))}

    job = Job(build, data, {"epochs": 1})
    try:
        reference = job.plain()
    except TypeError:
        pytest.skip("plain Keras cannot apply the orthogonal regularizer to these batches")
    with pool.leaving(8):
        run = job.guarded()

    assert run.report.plan.partitioned and run.report.exact, run.report
    job.assert_same(run, reference)
