import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support import isolation, memory
from tests.support.jobs import (
    BATCH,
    REACTIVE,
    TIGHT_MIB,
    Job,
    arrays,
    classifier,
    classify,
    hidden,
    keras,
    layers,
    sequences,
)

LARGE = 400


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_recovers_from_a_real_failure(method, pool):
    model, (x, y) = Job().model(), sequences(LARGE + 11)
    arguments = {"x": x, "batch_size": LARGE, "verbose": 0} | (
        {"y": y} if method == "evaluate" else {}
    )
    reference = getattr(model, method)(**arguments)
    with pool.leaving(20), pytest.raises(tf.errors.ResourceExhaustedError):
        getattr(model, method)(**arguments)
    guard = oomguard.OOMGuard(REACTIVE)
    with pool.leaving(20):
        result = getattr(oomguard, method)(model, **arguments, callbacks=[guard])

    np.testing.assert_allclose(result, reference, rtol=1e-5)
    assert type(result) is type(reference)
    assert guard.report.failed_allocations >= 1
    assert guard.report.exact


@pytest.mark.slow
def test_validation_has_a_micro_batch_size_of_its_own(pool):
    job = Job(options={"batch_size": 16, "validation_batch_size": LARGE})
    validation = {"validation_data": sequences(LARGE, seed=1)}
    reference = job.plain(**validation)
    with pool.leaving(20):
        job.assert_plain_fails(**validation)
    with pool.leaving(20):
        run = job.guarded(REACTIVE, **validation)

    job.assert_same(run, reference)
    assert (run.actions("train"), run.report.micro_batch_size) == ([], 16)
    assert "split" in run.actions("evaluate")


@pytest.mark.slow
def test_predictions_larger_than_the_device_are_gathered_on_the_host(pool):
    inputs = keras.Input((None, 4))
    model, (x, _) = keras.Model(inputs, {"wide": hidden(inputs)}), sequences(LARGE)
    reference = model.predict(x, verbose=0)
    with pool.leaving(TIGHT_MIB), pytest.raises(tf.errors.ResourceExhaustedError):
        model.predict(x, verbose=0)
    with pool.leaving(TIGHT_MIB):
        result = oomguard.predict(model, x, verbose=0)

    np.testing.assert_array_equal(result["wide"], reference["wide"])


def large_arrays():
    def build():
        inputs = keras.Input((4096,))
        model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
        model.compile(keras.optimizers.SGD(1e-4), "mse")
        return model

    x = np.random.default_rng(0).normal(size=(2048, 4096))
    return Job(build, lambda: {"x": x, "y": x[:, 0], "validation_split": 0.5, "shuffle": False})


PLAIN_ON_LARGE_ARRAYS = """
from tests.integrations.keras.test_evaluate_and_predict import TIGHT_MIB, large_arrays, memory

with memory.Pool().leaving(TIGHT_MIB):
    large_arrays().plain()
"""


@pytest.mark.slow
def test_arrays_larger_than_the_device_train_at_the_same_batch_size(pool):
    # Apart, since TensorFlow crashes when the CPU allocator refuses an array.
    control = isolation.python("-c", PLAIN_ON_LARGE_ARRAYS, env=memory.CAPPED_CPU)
    assert control.returncode != 0
    assert "ran out of memory trying to allocate 16.00MiB" in control.stderr

    job = large_arrays()
    reference = job.plain()
    del reference.model
    with pool.leaving(TIGHT_MIB):
        run = job.guarded()

    job.assert_same(run, reference)
    assert (run.report.events, run.report.micro_batch_size) == ([], 32)


def ending_with(function):
    inputs = keras.Input((None, 4))
    return keras.Model(inputs, layers.Lambda(function)(classify(hidden(inputs))))


def test_predictions_that_are_not_one_row_a_sample_are_joined(pool):
    model, x = ending_with(lambda p: tf.reshape(tf.argsort(p), [-1])), arrays()["x"]
    expected, guard = model.predict(x, 96, 0), oomguard.OOMGuard()
    with pool.leaving(5):
        predictions = oomguard.predict(model, x, 96, 0, callbacks=[guard])

    assert guard.report.micro_batch_size < 96
    np.testing.assert_array_equal(predictions, expected)


def test_predictions_whose_batch_axis_is_not_the_first_are_joined(pool):
    model, x = ending_with(tf.transpose), arrays()["x"][:BATCH]
    expected, guard = model.predict(x, BATCH, 0), oomguard.OOMGuard()
    with pool.leaving(5):
        predictions = oomguard.predict(model, x, BATCH, 0, callbacks=[guard])

    assert guard.report.micro_batch_size < BATCH
    np.testing.assert_allclose(predictions, expected, rtol=1e-5)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_plans_ahead(steps_per_execution, pool):
    model, data = Job(lambda: classifier(steps_per_execution=steps_per_execution)).model(), arrays()
    x, y = data["x"], data["y"]
    expected = model.predict(x, BATCH, 0), model.evaluate(x, y, BATCH, 0, return_dict=True)
    guard = oomguard.OOMGuard()
    with pool.leaving(5):
        np.testing.assert_allclose(oomguard.predict(model, x, BATCH, 0), expected[0], rtol=1e-5)
        logs = oomguard.evaluate(model, x, y, BATCH, 0, return_dict=True, callbacks=[guard])

    assert logs == pytest.approx(expected[1], rel=1e-5)
    assert guard.report.failed_allocations == 0
    assert guard.report.micro_batch_size < BATCH
