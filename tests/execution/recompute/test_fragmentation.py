"""A small tensor that outlives the activations around it must not divide the freed memory."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support.jobs import distance, flat, keras

pytestmark = pytest.mark.slow

WIDTH = 128
PRODUCT_BYTES = 4 * WIDTH * WIDTH


def job(decorate):
    random = np.random.default_rng(0)
    weights = [tf.Variable(random.normal(size=(2, WIDTH)).astype("float32")) for _ in range(2)]
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build(weights)

    def step(x):
        with tf.GradientTape() as tape:
            left, right = (tf.tanh(x[0] @ weight) for weight in weights)  # 6 MiB each.
            product = tf.matmul(left, right, transpose_a=True)  # 64 KiB, made while both exist.
            largest = tf.reduce_max(tf.tile(product, [528, 1]))  # Needs one block of 33 MiB.
            loss = tf.reduce_sum(product / tf.stop_gradient(largest))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    return weights, decorate(optimizer)(step)


def test_the_largest_tensor_gets_the_memory_of_the_dropped_activations(pool):
    x = tf.constant(np.random.default_rng(1).normal(size=(1, 12288, 2)), tf.float32)
    expected, plain = job(lambda _: tf.function)
    weights, guarded = job(oomguard.step)
    initial = flat(weights)

    with pool.leaving(40), pytest.raises(tf.errors.ResourceExhaustedError):
        plain(x)
    with pool.leaving(40):
        # The ballast leaves a few holes, in which the product would be harmless.
        _plugs = [pool.take(PRODUCT_BYTES) for _ in range(8)]
        for _ in range(3):
            guarded(x)
    for _ in range(3):
        plain(x)

    assert guarded.report.plan.recompute and guarded.report.exact
    assert guarded.report.failed_allocations == 0
    assert distance(flat(weights), flat(expected), initial) < 1e-3
