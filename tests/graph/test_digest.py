"""Two traces have one digest if, and only if, they compute the same."""

import numpy as np
import pytest
import tensorflow as tf

from oomguard._graph.digest import array_digest, function_digest
from tests.support.jobs import keras, layers

SPEC = tf.TensorSpec([None, 200])


def digest(function, spec=SPEC, **options):
    traced = tf.function(function, autograph=False, **options).get_concrete_function(spec)
    return function_digest(traced)


def step_with_generated_names():
    model = keras.Sequential([keras.Input((None, 2)), layers.LSTM(2), layers.Dense(1)])

    @tf.custom_gradient
    def reversed_gradient(x):
        return tf.identity(x), lambda upstream: -upstream

    def step(x):
        with tf.GradientTape() as tape:
            y = tf.function(reversed_gradient, autograph=False)(model(x))
            tf.debugging.assert_greater(y, -9.0)
            loss = tf.cond(tf.size(y) > 1, lambda: tf.reduce_sum(y), lambda: tf.reduce_max(y))
        tf.py_function(lambda value: value, [loss], tf.float32)
        return tape.gradient(loss, model.trainable_weights)

    return step


def test_generated_names_and_the_values_of_variables_do_not_count():
    spec = tf.TensorSpec([None, None, 2])
    assert digest(step_with_generated_names(), spec) == digest(step_with_generated_names(), spec)


def times(factor):
    return lambda x: x * factor


def test_any_other_difference_counts():
    ones, changed = np.ones((2, 200), "float32")
    changed[117] = 2
    first, second = tf.Variable(1.0), tf.Variable(1.0)

    def draw():
        return tf.random.uniform([])

    functions = [
        *map(times, [2.0, 3.0, ones, changed, tf.constant(ones), tf.constant(changed)]),
        *map(times, [first, tf.Variable(ones)]),
        lambda x: x + 2.0,
        lambda x: x - 2.0,
        lambda x: 2.0 - x,
        lambda x: tf.nn.leaky_relu(x, 0.1),
        lambda x: tf.nn.leaky_relu(x, 0.2),
        lambda x: tf.split(x, 2, axis=1)[0],
        lambda x: tf.split(x, 2, axis=1)[1],
        lambda x: (x, -x),
        lambda x: (-x, x),
        lambda x: {"a": x, "b": -x},
        lambda x: x * first + first,
        lambda x: x * first + second,
        lambda x: (first.assign_add(1.0), x)[1],
        lambda x: (first.assign_add(2.0), x)[1],
        lambda x: tf.function(times(2.0), autograph=False)(x),
        lambda x: tf.function(times(3.0), autograph=False)(x),
        lambda x: tf.switch_case(tf.size(x), [lambda: x, lambda: x * 2]),
        lambda x: tf.switch_case(tf.size(x), [lambda: x, lambda: x * 3]),
        lambda x: [(a := draw()) - (b := draw()), a - b],
        lambda x: [(a := draw()) - draw(), a - a],
    ]
    digests = [digest(function) for function in functions]
    digests += [digest(times(2.0), tf.TensorSpec([3, 200])), digest(times(2.0), jit_compile=True)]

    assert len(set(digests)) == len(digests)
    assert digest(times(tf.constant(ones))) == digest(times(tf.constant(ones)))


@pytest.mark.parametrize("dtype", ["float32", "U3", object])
def test_an_array_counts_by_its_elements_and_not_by_its_layout(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    assert array_digest(array) == array_digest(np.asfortranarray(array))
    assert len({array_digest(it) for it in (array, array[::-1], array.reshape(3, 2))}) == 3
