"""Steps whose Python looks at a static size, or creates a variable, as it is traced."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support.jobs import (
    TIGHT_MIB,
    Job,
    arrays,
    classifier,
    codes,
    hidden,
    keras,
    layers,
    sequences,
)

EVEN = 115  # It divides the samples, so plain Keras 2 sees it too.


class SkippingShortBatches(keras.Model):
    def train_step(self, data):
        return super().train_step(data) if data[0].shape[0] == self.full else {"loss": 0.0}


def skipping(full):
    model = classifier(kind=SkippingShortBatches, metrics=None)
    model.full = full
    return model


class Scaled(layers.Layer):
    def __init__(self, size_of):
        super().__init__()
        self.size_of = size_of

    def call(self, x):
        return x * 50 / (self.size_of(x) or 10)


def scaled(size_of):
    return classifier(middle=lambda x: hidden(Scaled(size_of)(x)))


def first(x):
    size, _, _ = x.shape
    return size


READERS = {
    "a comparison": partial(skipping, EVEN),
    "an index": partial(scaled, lambda x: x.shape[0]),
    "a list": partial(scaled, lambda x: x.shape.as_list()[0]),
    "unpacking": partial(scaled, first),
}


@pytest.mark.parametrize("name", READERS)
def test_a_step_sees_the_batch_size_that_plain_keras_shows_it(name):
    job = Job(READERS[name], partial(arrays, batch_size=EVEN))

    job.assert_same(job.guarded(), job.plain())


def test_it_sees_none_where_plain_keras_shows_that_however_long_the_run():
    job = Job(READERS["an index"], options={"epochs": 8})

    job.assert_same(job.guarded(), job.plain())


def test_it_goes_on_seeing_the_batch_size_when_lengths_vary():
    x, y = sequences(8)
    specs = tf.TensorSpec([8, None, 4]), tf.TensorSpec([8], tf.int64)
    batches = tf.data.Dataset.from_generator(
        lambda: ((x[:, :length], y) for length in (5, 9, 7, 5)), output_signature=specs
    )
    job = Job(partial(skipping, 8), lambda: {"x": batches.repeat(), "shuffle": False})
    run = job.guarded(steps_per_epoch=4)

    job.assert_same(run, job.plain(steps_per_epoch=4))
    assert run.iterations == 8


@pytest.mark.slow
@pytest.mark.any_version
def test_its_micro_batches_take_the_branch_of_the_whole_batch(pool):
    job = Job(READERS["a comparison"], partial(arrays, batch_size=EVEN))
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.iterations == 4 and run.report.exact and run.report.micro_batch_size < EVEN


def test_a_size_that_is_read_and_not_used_leaves_one_trace_for_all_sizes():
    traces = []

    @oomguard.step
    def mean(x):
        _, width = x.shape
        traces.append(None)
        return tf.reduce_sum(x, 1) / width

    mean(tf.ones([2, 3]))
    count = len(traces)

    assert [len(mean(tf.ones([size, 3]))) for size in (4, 5)] == [4, 5] and len(traces) == count


def test_a_custom_step_sees_each_size():
    step = oomguard.step(lambda x: x / (x.shape[0] or 1))

    assert [float(step(tf.ones(size))[0]) for size in (2, 4, 2)] == [0.5, 0.25, 0.5]


INITIAL_VALUES = {
    "a draw": (lambda weight, x: tf.random.normal([4], seed=1), False),
    "a weight": (lambda weight, x: weight + 1, True),
    "the batch": (lambda weight, x: tf.math.reduce_std(x, (0, 1)), True),
    "a function of the batch": (lambda weight, x: lambda: tf.ones_like(x[0, 0]), True),
}


@pytest.mark.parametrize("name", INITIAL_VALUES)
def test_a_variable_that_the_step_creates_starts_as_in_plain_tensorflow(name):
    initial_value, needs_the_step = INITIAL_VALUES[name]
    x = tf.constant(sequences(8)[0])

    def train(decorate):
        tf.random.set_seed(0)
        weight, optimizer, made = tf.Variable([1.0, 2, 3, 4]), keras.optimizers.SGD(0.1), []

        def step(x):
            if not made:
                made.append(tf.Variable(2.0, trainable=False))
                made.append(tf.Variable(initial_value(weight, x), trainable=False))
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x * weight - made[0] * made[1]) ** 2)
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
            return loss

        step = decorate(step)
        return [float(step(x)) for _ in range(3)], step

    (expected, _), (found, step) = train(tf.function), train(oomguard.step)

    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert codes(step.report.events) == ["unguarded"] * needs_the_step
