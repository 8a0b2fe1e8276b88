"""Resuming a `fit`."""

import gc
import itertools
import resource
import signal

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._patching import patched
from tests.integrations.restarts.jobs import (
    DeathError,
    DiesInEpoch2,
    X,
    Y,
    a_process,
    batches,
    die,
    job,
    lora,
    model,
    resumed,
)
from tests.support.jobs import KERAS3, codes, flat, keras, layers, only_keras2, only_keras3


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


class SavesLittle(layers.Dense):
    def save_own_variables(self, store):
        store["0"] = np.round(self.kernel.numpy(), 1)

    def load_own_variables(self, store):
        self.kernel.assign(store["0"])


def quantized_lora():
    built = model(layers.Dense(8))
    built.quantize("int8")
    for layer in built.layers:
        layer.enable_lora(2)
    built.compile("adam", "mse", jit_compile=False)
    return built


class OfManyKinds(layers.Layer):
    """It has a table, and variables that are made late and that Keras 3 does not know of."""

    def build(self, shape):
        with tf.init_scope():
            self.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0)
        self.kept = [
            tf.Variable(lambda: tf.ones(4, tf.bfloat16), trainable=False),
            tf.Variable("a", trainable=False),
        ]

    def call(self, x):
        half, text = self.kept
        self.table.insert(
            tf.constant(0, tf.int64), count := self.table[tf.constant(0, tf.int64)] + 1
        )
        length = tf.cast(tf.strings.length(text.assign(text + "a")), tf.float32)
        return (
            x * tf.cast(half.assign(half * 0.875), tf.float32)
            + length / 8
            - tf.reshape(1 / count, [])
        )

    def compute_output_shape(self, shape):
        return shape


def stateful():
    recurrent = [layers.Reshape((2, 2)), layers.SimpleRNN(4, stateful=True)]
    return model(keras.Input((4,), batch_size=8), *recurrent, shape=None)


def with_an_outside_optimizer():
    optimizer = keras.optimizers.Adam()

    class Outsourced(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            weights = self.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": loss}

    return model(kind=Outsourced)


EXACT = {
    "LoRA": pytest.param(job(lora), marks=only_keras3),
    "quantized LoRA": pytest.param(job(quantized_lora), marks=only_keras3),
    "a layer that saves other values": job(lambda: model(SavesLittle(4))),
    "a stateful RNN": job(stateful),
    "a variable outside the model": job(annealed),
    "an optimizer outside the model": job(with_an_outside_optimizer),
    "variables of many kinds": job(lambda: model(OfManyKinds(), shape=None)),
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


def with_a_second_stream():
    stream = iter(tf.data.Dataset.range(99, output_type=tf.float32))
    built = model()
    built.compile(
        "sgd", lambda y, predicted: (y - predicted - next(stream)) ** 2, jit_compile=False
    )
    return built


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
        (job(x=lambda: batches().shuffle(3)), ["resumed-data"]),
        (job(with_a_second_stream), ["resumed-state"]),
    ],
    ids=["a shuffle and a callback", "a data set", "an iterator in the step"],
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


def test_another_jobs_backup_is_kept_and_not_applied(tmp_path):
    first, other = (job(lambda it=it: model(layers.Activation(it))) for it in ("relu", "tanh"))
    die(first, tmp_path)
    with a_process(tmp_path):
        run = other.guarded()
    [event] = [event for event in run.report.events if event.code == "another-model"]
    assert str(tmp_path / "set-aside-1") in event.message and run.report.exact
    np.testing.assert_allclose(run.weights, other.plain().weights, atol=1e-6)
    with a_process(tmp_path / "set-aside-1"):
        assert "fit-resumed" in codes(first.guarded().report.events)


def starting_from(value, rate=0.1):
    def build():
        built = model(optimizer=keras.optimizers.SGD(rate))
        built.set_weights([np.full(it.shape, value) for it in built.get_weights()])
        return built

    return job(build)


@pytest.mark.parametrize(
    ("launch", "second", "is_resumed"),
    [
        ("a", starting_from(2), True),
        ("b", starting_from(2), False),
        ("a", starting_from(1, 0.2), False),
    ],
)
def test_only_the_run_that_was_launched_may_start_from_other_weights(
    launch, second, is_resumed, tmp_path
):
    die(first := starting_from(1), tmp_path, launch="a")
    with a_process(tmp_path, launch=launch):
        run = second.guarded()
    expected = first if is_resumed else second
    np.testing.assert_allclose(run.weights, expected.plain().weights, atol=1e-6)


class Drawn(keras.utils.Sequence):
    """It keeps a state, and draws from NumPy's generator."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(24)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows] + np.random.normal(), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def noisy_batches():
    while True:
        yield X[:8] + np.random.normal(), Y[:8]


class Decay(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.seen = epoch
        self.model.optimizer.learning_rate.assign(0.01 / (1 + self.seen))


@pytest.mark.parametrize("data", [Drawn, noisy_batches])
def test_a_fit_after_one_that_was_skipped_is_the_same_job(data, tmp_path):
    def script():
        keras.utils.set_random_seed(0)
        body, stopping = model(layers.Dropout(0.1)), keras.callbacks.EarlyStopping(patience=9)
        callbacks = [stopping, Decay()]
        shared = {"x": data(), "steps_per_epoch": 3, "validation_data": (X, Y), "verbose": 0}
        oomguard.fit(body, epochs=2, callbacks=callbacks, **shared)
        return oomguard.fit(model(body), epochs=3, callbacks=[*callbacks, DiesInEpoch2()], **shared)

    with a_process(tmp_path), patched(DiesInEpoch2, "is_armed", True), pytest.raises(DeathError):
        script()
    with a_process(tmp_path):
        assert "fit-resumed" in codes(script().report.events)


def making(value):
    def make(*_):
        vars(callback.model)["late"] = tf.Variable(value)

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=make)
    return [callback]


def test_a_variable_that_the_restarted_model_lacks_stops_the_run_unless_it_is_a_counter(tmp_path):
    assert "fit-resumed" in codes(
        resumed(job(callbacks=lambda: making([1, 2, 3])), tmp_path / "a").report.events
    )
    with pytest.raises(ValueError, match="only one of the backup and the model has"):
        resumed(job(callbacks=lambda: making([1.0])), tmp_path / "b")


def test_a_file_that_python_has_read_counts_and_one_that_it_writes_does_not(tmp_path):
    def read():
        for n in itertools.cycle(range(3)):
            with open(f"{tmp_path}/log", "a") as log:
                log.write("read")
            yield tuple(np.load(f"{tmp_path}/{n}.npy"))

    def events_after_writing(last):
        for n, x in enumerate((X, X, last)):
            np.save(tmp_path / f"{n}.npy", (x, Y))
        with a_process(tmp_path / "backups"):
            return job(x=read, steps_per_epoch=3).guarded().report.events

    events_after_writing(X)
    assert "fit-finished" in codes(events_after_writing(X))
    assert any("2.npy' has changed" in event.message for event in events_after_writing(-X))


def test_keras_reads_the_weights_of_a_backup(tmp_path):
    with a_process(tmp_path):
        run = job().guarded()
    loaded = model()
    name = "model.weights.h5" if KERAS3 else "model.ckpt"
    loaded.optimizer.build(loaded.trainable_weights)
    loaded.load_weights(str(tmp_path / "fit-1/epoch-3" / name))
    np.testing.assert_array_equal(flat(loaded.weights), run.weights)
    assert loaded.optimizer.iterations.numpy() == run.iterations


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
