"""Resuming a `fit`. Here an exception stands for the death, and a new `Run` for the new process."""

import gc
import os
import resource
import signal
import tempfile
from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._integrations.everything import _with_backups
from oomguard._integrations.restarts import resume
from oomguard._integrations.restarts.notes import Notebook, Notes, Orders
from oomguard._patching import patched
from tests.support.jobs import KERAS3, Job, codes, keras, layers, only_keras2

X, Y = np.random.default_rng(0).normal(size=(2, 24, 4)).astype("float32")


class DeathError(BaseException):
    pass


class DiesInEpoch2(keras.callbacks.Callback):
    is_armed = False

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1 and self.is_armed:
            raise DeathError


@contextmanager
def a_process(folder, **orders):
    with tempfile.TemporaryFile() as file:
        Notebook(file.fileno()).write(Notes())
        given = Orders(parent=os.getppid(), folder=str(folder), notebook=file.fileno(), **orders)
        resume._run_of.cache_clear()
        with patched(keras.Model, "fit", _with_backups(keras.Model.fit, given)):
            yield Notebook(file.fileno())


def model(*middle, optimizer="adam", kind=keras.Sequential, shape=(4,)):
    built = kind([*([keras.Input(shape)] if shape else []), *middle, layers.Dense(4)])
    built.compile(optimizer, "mse", jit_compile=False)
    return built


def job(build=model, **arguments):
    def data():
        made = {name: it() if callable(it) else it for name, it in arguments.items()}
        arrays = {} if "x" in made else {"x": X, "y": Y, "batch_size": 8}
        callbacks = [*made.pop("callbacks", []), DiesInEpoch2()]
        return {"epochs": 3, "shuffle": False, "callbacks": callbacks, **arrays, **made}

    return Job(build, data)


def die(job, folder):
    with a_process(folder), patched(DiesInEpoch2, "is_armed", True), pytest.raises(DeathError):
        job.guarded()


def resumed(job, folder):
    die(job, folder)
    with a_process(folder):
        return job.guarded()


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)


class Annealed(layers.Layer):
    count = None

    def call(self, x):
        return x / type(self).count.assign_add(1.0)


def annealed():
    Annealed.count = tf.Variable(0.0)
    return model(Annealed())


class Counts(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.seen = epoch


def halving():
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)]


def legacy_adam():
    return model(optimizer=keras.optimizers.legacy.Adam())


def scaled_loss():
    package = keras.optimizers if KERAS3 else keras.mixed_precision
    return model(optimizer=package.LossScaleOptimizer(keras.optimizers.Adam()))


def reader():
    words = layers.TextVectorization(output_sequence_length=2, vocabulary=["a", "b"])
    inputs = keras.Input((1,), dtype="string")
    return model(inputs, words, layers.Embedding(4, 2), layers.Flatten(), shape=None)


def texts():
    return batches().map(lambda _, y: (tf.fill((8, 1), "a b"), y))


class Rivals(keras.Model):
    """Like a GAN, it has two optimizers, and is never called."""

    def __init__(self):
        super().__init__()
        self.forger, self.judge = model(), model(optimizer="rmsprop")
        self.compile(jit_compile=False)

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_mean((self.judge(self.forger(data[0])) - data[1]) ** 2)
        for part in (self.forger, self.judge):
            weights = part.trainable_weights
            part.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}


EXACT = {
    "two optimizers": job(Rivals),
    "a loss scale": job(scaled_loss),
    "a vocabulary": job(reader, x=texts),
    "a model that is not built": job(lambda: model(shape=None), callbacks=halving),
    "an endless data set": job(x=lambda: batches().repeat(), steps_per_epoch=2),
    "a legacy optimizer": pytest.param(job(legacy_adam), marks=only_keras2),
}


@pytest.mark.parametrize("case", EXACT.values(), ids=EXACT)
def test_the_resumed_fit_is_exact(case, tmp_path):
    run, reference = resumed(case, tmp_path), case.plain()
    np.testing.assert_allclose(run.weights, reference.weights, atol=1e-6)
    np.testing.assert_allclose(run.history["loss"], reference.history["loss"], rtol=1e-5)
    assert run.report.exact and "fit-resumed" in codes(run.report.events)


def test_dropout_is_exact_or_says_so(tmp_path):
    case = job(lambda: model(layers.Dropout(0.5)))
    run = resumed(case, tmp_path)
    assert codes(run.report.caveats) == ([] if KERAS3 else ["resumed-draws"])
    if KERAS3:
        np.testing.assert_allclose(run.weights, case.plain().weights, atol=1e-6)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (job(shuffle=True, callbacks=lambda: [Counts()]), ["resumed-data", "resumed-state"]),
        (job(annealed, x=lambda: batches().shuffle(3)), ["resumed-data", "resumed-state"]),
    ],
    ids=["a shuffle and a callback", "a data set and a variable"],
)
def test_what_cannot_be_restored_is_a_caveat(case, expected, tmp_path):
    assert sorted(codes(resumed(case, tmp_path).report.caveats)) == expected


@pytest.mark.sweep
def test_slots_that_do_not_fit_are_restored_on_the_host(pool, tmp_path):
    x = np.ones((8, 512), "float32")
    case = job(lambda: model(*map(layers.Dense, [512] * 8), shape=(512,)), x=x, y=x[:, :4])
    with pool.leaving(18):  # The weights take 8 MiB, and Adam's slots 16.
        case.assert_plain_fails()
        gc.collect()
        die(case, tmp_path)
        gc.collect()
        with a_process(tmp_path):
            run = case.guarded()
    assert run.report.exact and run.report.plan.offload.slot_bytes
    assert case.distance(run, case.plain()) < 1e-3


def test_a_backup_is_not_applied_to_another_model(tmp_path):
    die(job(lambda: model(layers.Activation("relu"))), tmp_path)
    other = job(lambda: model(layers.Activation("tanh")))
    with a_process(tmp_path):
        run = other.guarded()
    assert "another-model" in codes(run.report.events) and run.report.exact
    np.testing.assert_allclose(run.weights, other.plain().weights, atol=1e-6)


def test_damaged_weights_are_refused_and_kept(tmp_path):
    die(job(), tmp_path)
    for file in (files := list(tmp_path.glob("fit-1/epoch-1/model.*"))):
        file.write_bytes(file.read_bytes()[:50])
    with a_process(tmp_path), pytest.raises(ValueError, match="To start afresh, remove"):
        job().guarded()
    assert files and all(file.exists() for file in files)


def test_a_size_that_the_last_process_died_at_is_not_tried_again(tmp_path):
    with a_process(tmp_path, fatal_sizes=((1, 8),)) as notebook:
        sizes = []
        watch = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: sizes.append(notebook.read().micro_batch_size)
        )
        run = job(callbacks=[watch]).guarded()
    assert sizes == [4] * 3 and run.report.exact
    np.testing.assert_allclose(run.weights, job().plain().weights, atol=1e-5)


def test_a_disk_that_takes_no_more_gives_one_warning(tmp_path):
    """The limit on a file's size stands for the full disk: the write itself fails, part way."""
    case, usual = job(lambda: model(layers.Dense(2**15))), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN
    with a_process(tmp_path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, usual[1]))
        try:
            history = oomguard.fit(case.model(), **case.arguments())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    [warning] = [event for event in history.report.events if event.code == "backup-failed"]
    assert "File too large" in warning.message
    assert len(history.history["loss"]) == 3 and history.report.exact
    assert [path.name for path in tmp_path.glob("fit-1/*")] == ["epoch-0"]
