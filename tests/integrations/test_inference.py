"""`oomguard.predict` on what is not a Keras model, and `@oomguard.step()`."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import oomguard
from tests.support.jobs import (
    REACTIVE,
    Job,
    classifier,
    codes,
    export,
    keras,
    layers,
    sequences,
)

SAMPLES, FREE_MIB = 400, 20
X = sequences(SAMPLES)[0]


@pytest.fixture(scope="module")
def model():
    return Job().model()


@pytest.fixture(scope="module")
def loaded(model, tmp_path_factory):
    export(model, folder := tmp_path_factory.mktemp("saved"))
    return tf.saved_model.load(folder)


FORMS = {
    "SavedModel": lambda model, loaded: loaded,
    "signature": lambda model, loaded: loaded.signatures["serving_default"],
    "tf.function": lambda model, loaded: tf.function(model),
    "function": lambda model, loaded: lambda batch: model(batch),
    "builder": lambda model, loaded: lambda dimensions: Job().model(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_forward_pass_is_planned(form, model, loaded, pool):
    expected, report = model(X).numpy(), oomguard.Report()
    with pool.leaving(FREE_MIB):
        x, given = X.astype(float), FORMS[form](model, loaded)
        result = oomguard.predict(given, x, batch_size=SAMPLES - 9, verbose=0, report=report)

    (result,) = result.values() if form == "signature" else [result]
    assert isinstance(result, np.ndarray)
    np.testing.assert_allclose(result, expected, atol=1e-6)
    assert report.exact and report.micro_batch_size < SAMPLES - 9
    assert report.failed_allocations == 0


@pytest.mark.slow
def test_a_step_with_no_optimizer_recovers_from_a_real_failure(model, loaded, pool):
    (signature, expected) = loaded.signatures["serving_default"], model(X).numpy()
    (name,) = signature.structured_input_signature[1]

    def forward(x, scale=1):
        return [it * scale for it in signature(**{name: x}).values()]

    step = oomguard.step(policy=REACTIVE)(forward)
    with pool.leaving(FREE_MIB), pytest.raises(tf.errors.ResourceExhaustedError):
        forward(tf.constant(X))
    with pool.leaving(FREE_MIB):
        (result,) = step(X, scale=2)

    np.testing.assert_allclose(result, 2 * expected, atol=1e-6)
    assert step.report.exact and step.report.failed_allocations >= 1
    assert {event.phase for event in step.report.events} == {"predict"}


ROWS = np.arange(10.0).reshape(5, 2)
SOURCES = {
    "list": ROWS.tolist,
    "data frame": lambda: pd.DataFrame(ROWS),
    "tensor": lambda: tf.constant(ROWS),
    "data set with labels": lambda: tf.data.Dataset.from_tensor_slices((ROWS, ROWS)).batch(2),
    "generator": lambda: (ROWS[start : start + 2] for start in range(0, 5, 2)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_data_in_any_form_keeps_its_precision(source):
    result = oomguard.predict(lambda x: {"tiny": x + 1e-12}, SOURCES[source](), batch_size=2)

    np.testing.assert_array_equal(result["tiny"], ROWS + 1e-12)


def test_several_inputs_go_by_name_or_in_order(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([None, 2])
    module.less = tf.function(lambda b, a: b - a, input_signature=[spec, spec])
    tf.saved_model.save(module, tmp_path, module.less)
    loaded, named = tf.saved_model.load(tmp_path), {"a": ROWS, "b": 3 * ROWS}

    for function in (loaded.less, module.less.get_concrete_function(), lambda b, a: b - a):
        for x in (named, [3 * ROWS, ROWS]):
            np.testing.assert_array_equal(oomguard.predict(function, x), 2 * ROWS)
    np.testing.assert_array_equal(oomguard.predict(loaded, named)["output_0"], 2 * ROWS)
    with pytest.raises(ValueError, match=r"takes the inputs \['a', 'b'\]"):
        oomguard.predict(loaded, [ROWS, ROWS])


def test_batches_are_joined_along_each_outputs_own_batch_axis():
    def forward(x):
        return {"rows": x, "cache": tf.stack([x, -x])}

    result = oomguard.predict(forward, ROWS, batch_size=2)

    np.testing.assert_array_equal(result["cache"], [ROWS, -ROWS])
    with pytest.raises(ValueError, match=r"`outputs\['cache'\]` should differ"):
        oomguard.predict(forward, iter([ROWS, ROWS[:, :1]]))


def test_a_fixed_batch_size_is_the_default():
    double = tf.function(lambda x: 2 * x, input_signature=[tf.TensorSpec([1, 2])])

    np.testing.assert_array_equal(oomguard.predict(double, ROWS), 2 * ROWS)


def test_a_layer_is_built_by_its_first_batch():
    layer = layers.Dense(3)

    np.testing.assert_allclose(oomguard.predict(layer, ROWS), layer(ROWS), rtol=1e-5)


def test_what_cannot_be_traced_runs_as_it_is_with_one_line():
    report = oomguard.Report()
    result = oomguard.predict(lambda x: x.numpy().sum(1), ROWS, batch_size=2, report=report)

    np.testing.assert_array_equal(result, ROWS.sum(1))
    assert codes(report.events) == ["unguarded"]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: oomguard.predict("folder", ROWS), TypeError, "a loaded SavedModel"),
        (lambda: oomguard.predict(tf.Module(), ROWS), ValueError, "one signature"),
        (lambda: oomguard.predict(tf.abs, ROWS[:0]), ValueError, "at least one sample"),
        (lambda: oomguard.predict(tf.abs, ROWS, 0), ValueError, "`batch_size`"),
        (lambda: oomguard.predict(tf.add, [ROWS, ROWS[1:]]), ValueError, "a row for each"),
        (lambda: oomguard.predict(lambda x: 1 // 0, ROWS), ZeroDivisionError, "by zero"),
        (lambda: oomguard.predict(lambda shape: classifier(0, 0, 0), X), TypeError, "positional"),
        (
            lambda: oomguard.predict(tf.abs, ROWS, callbacks=[keras.callbacks.History()]),
            ValueError,
            "`report=`",
        ),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()
