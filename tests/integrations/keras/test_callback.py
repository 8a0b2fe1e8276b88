"""`OOMGuard` among other callbacks, and what it leaves behind: nothing."""

import csv
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.func_graph import FuncGraph

import oomguard
from tests.support import isolation
from tests.support.jobs import (
    BATCH,
    GUARD_KEYS,
    REACTIVE,
    TIGHT_MIB,
    WIDTH,
    Job,
    arrays,
    classifier,
    compiled,
    flat,
    keras,
    on_batch,
    only_keras3,
)
from tests.support.memory import MIB


def interrupt(*_, **__):
    raise KeyboardInterrupt


def recorder(seen):
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append([batch, logs["loss"], logs["accuracy"]])
    )


@pytest.mark.slow
@pytest.mark.smoke
def test_the_callback_recovers_and_others_see_the_original_batches(pool):
    job, guard, expected, seen = Job(), oomguard.OOMGuard(REACTIVE), [], []
    reference = job.plain(callbacks=[recorder(expected)])
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.plain(callbacks=[guard, recorder(seen)])

    job.assert_same(run, reference)
    np.testing.assert_allclose(seen, expected, rtol=1e-4)
    assert guard.report.failed_allocations >= 1


def test_memory_and_micro_batches_reach_the_logs_from_the_first_epoch(pool, tmp_path, caplog):
    with pool.leaving(TIGHT_MIB):
        run = Job().guarded(callbacks=[keras.callbacks.CSVLogger(str(tmp_path / "log.csv"))])

    with open(tmp_path / "log.csv") as file:
        first = next(csv.DictReader(file))
    assert first.keys() >= GUARD_KEYS
    assert float(first["pieces"]) == run.history["pieces"][0] > 1
    assert max(run.history["peak_memory_mib"]) == pytest.approx(run.report.peak / MIB, abs=0.1)
    logged = [record.getMessage() for record in caplog.records if record.name == "oomguard"]
    assert logged == [str(event) for event in run.report.events]

    figure = run.report.plot(tmp_path / "memory.png")
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
    assert "a batch of 97 needs" in figure.get_supxlabel()


@pytest.mark.smoke
def test_tensorboard_shows_the_memory(tmp_path):
    Job().guarded(callbacks=[keras.callbacks.TensorBoard(str(tmp_path))])

    [file] = (tmp_path / "train").iterdir()
    events = tf.compat.v1.train.summary_iterator(str(file))
    assert "epoch_peak_memory_mib" in {value.tag for e in events for value in e.summary.value}


@pytest.mark.parametrize(
    ("place", "hoard"),
    [("device", lambda: tf.zeros([MIB])), ("host", lambda: np.ones(32 * MIB, np.uint8))],
)
def test_memory_that_grows_every_epoch_gets_one_warning(place, hoard):
    kept = []
    leak = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: kept.append(hoard()))
    report = Job().guarded(epochs=8, steps_per_epoch=None, callbacks=[leak]).report

    assert [(event.action, event.message.split()[0]) for event in report.events] == [
        ("leak", place)
    ]


def test_steady_memory_gets_no_warning():
    assert Job().guarded(epochs=8).report.events == []


@pytest.mark.parametrize(
    "hook", ["on_train_batch_begin", "on_train_batch_end", "on_test_batch_begin"]
)
def test_an_interrupted_run_leaves_later_ones_unguarded(hook):
    model, guard = Job().model(), oomguard.OOMGuard()
    stop = keras.callbacks.LambdaCallback(**{hook: interrupt})
    with pytest.raises(KeyboardInterrupt):
        model.fit(**arrays(validation_split=0.2), verbose=0, callbacks=[guard, stop])

    def check(*_):
        for function in (model.train_function, model.test_function):
            assert function is None or "oomguard" not in function.__module__

    model.evaluate(arrays()["x"], arrays()["y"], verbose=0)
    model.fit(**arrays(), verbose=0, callbacks=[on_batch(0, check)])
    assert not {"make_train_function", "make_test_function"} & vars(model).keys()


def test_one_guard_serves_several_runs(pool):
    model, guard = Job().model(), oomguard.OOMGuard()
    with pool.leaving(TIGHT_MIB), pytest.raises(KeyboardInterrupt):
        model.fit(**arrays(), verbose=0, callbacks=[guard, on_batch(1, interrupt)])
    first = guard.report
    model.evaluate(arrays()["x"], arrays()["y"], verbose=0, callbacks=[guard])

    assert first.micro_batch_size < BATCH
    assert (guard.report.events, guard.report.micro_batch_size) == ([], 32)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_the_report_is_with_the_history_after_any_error(error, pool):
    def fail():
        raise error

    model = Job().model()
    with pool.leaving(TIGHT_MIB), pytest.raises(error):
        oomguard.fit(model, **arrays(), epochs=2, verbose=0, callbacks=[on_batch(4, fail)])

    assert len(model.history.history["loss"]) == 1
    assert model.history.report.micro_batch_size < BATCH


@only_keras3
def test_a_model_of_tf_keras_is_guarded_beside_keras_3(pool):
    import tf_keras

    def build():
        tf_keras.utils.set_random_seed(0)
        wide = tf_keras.layers.Dense(WIDTH, "tanh", input_shape=(None, 4))
        head = [tf_keras.layers.GlobalAveragePooling1D(), tf_keras.layers.Dense(3, "softmax")]
        return compiled(tf_keras.Sequential([wide, *head]), tf_keras.optimizers.SGD(0.1))

    job = Job(build)
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.micro_batch_size < BATCH


def test_compiling_again_in_a_callback_takes_effect():
    def run(guards):
        model = Job().model()

        def freeze(*_):
            model.layers[1].trainable = False
            compiled(model, keras.optimizers.SGD(0.5))
            model.make_train_function(force=True)

        again = keras.callbacks.LambdaCallback(on_epoch_end=freeze)
        model.fit(**arrays(), epochs=2, verbose=0, callbacks=[*guards, again])
        return flat(model.weights)

    np.testing.assert_allclose(run([oomguard.OOMGuard()]), run([]), atol=1e-6)


def test_a_model_with_its_own_loop_is_left_alone():
    class OwnLoop(keras.Model):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    job = Job(lambda: classifier(kind=OwnLoop))
    run = job.guarded()

    job.assert_same(run, job.plain())
    assert run.actions() == ["stock"]


def load_without_oomguard(path):
    script = f"""
import sys
sys.modules["oomguard"] = None
import tensorflow as tf
model = tf.keras.models.load_model({str(path)!r})
print(model.optimizer.iterations.numpy(), model.get_weights()[0].sum())
"""
    return isolation.python("-c", script)


@pytest.mark.slow
def test_a_trained_model_loads_without_oomguard(pool, tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "model.keras"))
    with pool.leaving(TIGHT_MIB):
        model = Job().guarded(callbacks=[checkpoint]).model

    loaded = load_without_oomguard(tmp_path / "model.keras")
    assert loaded.stdout.split() == ["6", str(model.get_weights()[0].sum())], loaded.stderr


@pytest.mark.slow
@pytest.mark.sweep
def test_ten_models_in_a_row_hold_no_memory(pool):
    job, survivors, in_use = Job(), [], []
    for _ in range(10):
        with pool.leaving(TIGHT_MIB):
            survivors.append(weakref.ref(job.guarded(epochs=1).model))
        keras.backend.clear_session()
        gc.collect()
        in_use.append(pool.in_use())

    assert sum(model() is not None for model in survivors) <= 1
    assert in_use[-1] - in_use[4] < 5 * 4096  # Less than one weight of each model.


def test_keras_is_as_it_was_afterwards(pool):
    owners = [keras.losses.Loss, keras.metrics.Mean, FuncGraph]
    model = Job().model()
    before = [dict(vars(owner)) for owner in owners]
    with pool.leaving(TIGHT_MIB):
        oomguard.fit(model, **arrays(), verbose=0)

    assert [dict(vars(owner)) for owner in owners] == before
    assert not {"apply", "apply_gradients"} & vars(model.optimizer).keys()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda model: oomguard.fit("model.keras", [1]), TypeError, "Received: 'model.keras'"),
        (lambda model: oomguard.fit(model, **arrays(), policy={}), TypeError, "oomguard.Policy"),
        (lambda model: oomguard.fit(model, **arrays(), epoch=1), TypeError, "epoch"),
        (lambda model: oomguard.fit(lambda shape: 3, **arrays()), TypeError, "Received: 3"),
        (
            lambda model: oomguard.fit(model, policy=REACTIVE, callbacks=[oomguard.OOMGuard()]),
            ValueError,
            "keep one",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(Job().model())
