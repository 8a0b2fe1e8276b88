"""The copy of a function that the guard runs does what the function does, whatever that is."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support.jobs import REACTIVE, keras

pytestmark = pytest.mark.usefixtures("disabled_afterwards")

X = np.arange(6, dtype="float32").reshape(3, 2)


def update(optimizer, weight, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.tanh(weight * x))
    return optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])


def an_epoch_in_a_loop(optimizer, weight):
    def epoch(data):
        for x in data:
            update(optimizer, weight, x)

    return epoch, tf.data.Dataset.from_tensor_slices(X)


def an_update_in_a_branch(optimizer, weight):
    def step(x):
        if weight[0] > 0.95:
            update(optimizer, weight, x)

    return step, X


def an_update_in_another_function(optimizer, weight):
    inner = tf.function(lambda x: update(optimizer, weight, x), jit_compile=True)
    return lambda x: (inner(x), weight + 0)[1], X


def two_updates_and_their_counter(optimizer, weight):
    return lambda x: [update(optimizer, weight, x) + 0 for _ in range(2)], X


def a_sparse_gradient_of_ragged_rows(optimizer, weight):
    def step(rows):
        with tf.GradientTape() as tape:
            sums = tf.reduce_sum(tf.gather(weight, rows) ** 2, axis=1)
        optimizer.apply_gradients([(tape.gradient(sums, weight), weight)])
        return {"sums": sums, "rows": rows + 1, "text": tf.strings.as_string(sums), "none": None}

    return step, tf.ragged.constant([[0, 1, 1], [], [1]])


def a_result_that_the_update_computes_too(optimizer, weight):
    def step(x):
        gradient = x[1] * weight
        optimizer.apply_gradients([(gradient, weight)])
        return tf.square(gradient)

    return step, X


def a_variable_for_a_gradient(optimizer, weight):
    total = tf.Variable([0.0, 0.0])

    def step(x):
        total.assign_add(x[1])
        optimizer.apply_gradients([(total, weight)])

    return step, X


def the_gradient_of_a_loop(optimizer, weight):
    def step(x):
        with tf.GradientTape() as tape:
            states = tf.scan(lambda state, row: tf.tanh(state * weight + row), x)
        optimizer.apply_gradients([(tape.gradient(states, weight), weight)])
        return states

    return step, X / 6


def a_generator_a_table_and_python(_, weight):
    generator, calls = tf.random.Generator.from_seed(1), []
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def count(x):
        calls.append(x)
        return np.int64(len(calls))

    def step(x):
        key = tf.numpy_function(count, [x], tf.int64)
        table.insert(key, tf.reduce_sum(weight.assign_add(generator.normal([2]))))
        return key, table.size(), table.lookup(key - 1)

    return step, X


def a_variable_as_its_argument(_, weight):
    return lambda variable: variable.assign(variable * 2), weight


@pytest.mark.parametrize(
    "case",
    [
        an_epoch_in_a_loop,
        an_update_in_a_branch,
        an_update_in_another_function,
        two_updates_and_their_counter,
        a_sparse_gradient_of_ragged_rows,
        a_result_that_the_update_computes_too,
        a_variable_for_a_gradient,
        the_gradient_of_a_loop,
        a_generator_a_table_and_python,
        a_variable_as_its_argument,
    ],
)
def test_a_function_with(case):
    def run():
        weight, optimizer = tf.Variable([1.0, 0.5]), keras.optimizers.Adam(0.1)
        optimizer.build([weight])
        python, argument = case(optimizer, weight)
        function = tf.function(python)
        return [function(argument) for _ in range(3)], weight.value()

    expected, report = run(), oomguard.enable(REACTIVE)  # It guards whatever changes state.
    result = run()

    assert report.plan and report.exact and not report.events
    tf.nest.assert_same_structure(result, expected, expand_composites=True)
    pairs = (tf.nest.flatten(it, expand_composites=True) for it in (result, expected))
    for ours, theirs in zip(*pairs, strict=True):
        if ours is not None and ours.dtype.is_floating:
            np.testing.assert_allclose(ours, theirs, rtol=1e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)


def test_a_function_writes_the_variable_that_each_call_passes():
    report, variables = oomguard.enable(REACTIVE), [tf.Variable(X) for _ in range(6)]
    add = tf.function(lambda variable, change: variable.assign_add(change))
    for _ in range(2):
        for number, variable in enumerate(variables):
            add(variable, X * number)

    assert report.plan
    for number, variable in enumerate(variables):
        np.testing.assert_allclose(variable, X * (1 + 2 * number))


def test_models_are_saved_and_loaded(tmp_path):
    oomguard.enable(REACTIVE)
    words = keras.layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    module = tf.Module()
    module.model, module.words = model, words.lookup_table
    module.run = tf.function(lambda text: (model(X), module.words.lookup(text)))
    expected = module.run(tf.constant(["b"]))
    tf.saved_model.save(module, str(tmp_path / "module"))
    model.save(str(tmp_path / "model.keras"))
    loaded = tf.saved_model.load(str(tmp_path / "module"))
    results = loaded.run(tf.constant(["b"]))

    np.testing.assert_equal(list(map(np.array, results)), list(map(np.array, expected)))
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "model.keras")(X), model(X))
