"""Published training methods whose samples meet in unusual places, split and run whole."""

import pytest
import tensorflow as tf

from tests.support.jobs import keras, layers
from tests.support.partitioned import SAMPLES, checked_partition, growing

pytestmark = pytest.mark.sweep

WIDTH, WIDE = 4, 512


class Codebook(layers.Layer):
    """Vector quantisation, with codes that follow the mean of the samples they stand for."""

    def build(self, shape):
        self.codes = self.add_weight(shape=(5, WIDTH), trainable=False)

    def call(self, x):
        codes = tf.convert_to_tensor(self.codes)
        nearest = tf.argmin(tf.reduce_sum((x[:, None] - codes) ** 2, -1), -1)
        self.codes.assign(0.9 * codes + 0.1 * tf.math.unsorted_segment_mean(x, nearest, 5))
        return x + tf.stop_gradient(tf.gather(codes, nearest) - x)


class Queue(layers.Layer):
    """Attends to the features of earlier batches, as a memory bank does."""

    def build(self, shape):
        self.queue = self.add_weight(shape=(16, WIDTH), trainable=False)

    def call(self, x):
        queue = tf.convert_to_tensor(self.queue)
        self.queue.assign(tf.concat([x, queue], 0)[:16])
        return x + tf.nn.softmax(x @ tf.transpose(queue)) @ queue


class Experts(layers.Layer):
    """Routes each sample to one of two experts, with a loss that balances their loads."""

    def build(self, shape):
        self.kernels = self.add_weight(shape=(2, WIDTH, WIDTH))

    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.reduce_mean(tf.nn.softmax(x), 0) ** 2))
        route = tf.cast(x[:, 0] > x[:, 1], tf.int32)
        places = tf.dynamic_partition(tf.range(tf.shape(x)[0]), route, 2)
        parts = [it @ self.kernels[n] for n, it in enumerate(tf.dynamic_partition(x, route, 2))]
        return tf.reshape(tf.dynamic_stitch(places, parts), tf.shape(x))


def errors(model, x, y):
    return tf.reduce_sum((model(x, training=True) - y) ** 2, -1)


def gradients_of(loss, model):
    with tf.GradientTape() as tape:
        value = tf.reduce_mean(loss())
    return tape.gradient(value, model.trainable_weights)


def input_gradient(model, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_mean(errors(model, x, y))
    return tape.gradient(loss, x)


def usual(model, x, y):
    return gradients_of(lambda: errors(model, x, y) + sum(model.losses), model)


def sharpness_aware(model, x, y):
    ascent, _ = tf.clip_by_global_norm(usual(model, x, y), 0.1)
    for weight, change in zip(model.trainable_weights, ascent, strict=True):
        weight.assign_add(change)
    gradients = usual(model, x, y)
    for weight, change in zip(model.trainable_weights, ascent, strict=True):
        weight.assign_sub(change)
    return gradients


def adversarial(model, x, y):
    return usual(model, x + input_gradient(model, x, y), y)


def gradient_penalty(model, x, y):
    return gradients_of(lambda: (tf.norm(input_gradient(model, x, y), axis=1) - 1) ** 2, model)


def mixup(model, x, y):
    return usual(model, *(0.7 * it + 0.3 * tf.reverse(it, [0]) for it in (x, y)))


def hard_examples(model, x, y):
    return gradients_of(lambda: tf.nn.top_k(errors(model, x, y), tf.shape(x)[0] // 3).values, model)


def two_views(model, x, y):
    def disagreement():
        first, second = tf.split(model(tf.concat([x, x / 2], 0), training=True), 2)
        return (first - y) ** 2 + (first - second) ** 2

    return gradients_of(disagreement, model)


STEPS = sharpness_aware, adversarial, gradient_penalty, mixup, hard_examples, two_views


@pytest.mark.parametrize(
    ("middle", "gradients"),
    [pytest.param(kind, usual, id=kind.__name__) for kind in (Codebook, Queue, Experts)]
    + [pytest.param(layers.Identity, step, id=step.__name__) for step in STEPS],
)
def test_it_is_exact_and_keeps_no_wide_tensor_whole(middle, gradients):
    class Model(keras.Model):
        def train_step(self, data):
            found = gradients(self, *data)
            self.optimizer.apply_gradients(zip(found, self.trainable_weights, strict=True))
            return {"norm": tf.linalg.global_norm(found)}

    def block(x):
        return layers.Dense(WIDTH)(layers.Dense(WIDE, "tanh")(x))

    keras.utils.set_random_seed(0)
    inputs = keras.Input((WIDTH,))
    model = Model(inputs, block(middle()(block(inputs))))
    model.compile("sgd")
    partition, caveats = checked_partition(model, growing(WIDTH), growing(WIDTH, seed=1))

    assert caveats == []
    assert partition.stage_bytes < SAMPLES * WIDE * 4
