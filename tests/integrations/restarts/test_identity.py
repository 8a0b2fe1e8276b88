"""A job has one identity however often it is made, and another if it computes anything else."""

import os
import random
import tempfile
import time
import types
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

from oomguard._integrations.restarts.folder import State
from oomguard._integrations.restarts.identity import EarlierDigests, Job
from tests.integrations.restarts.jobs import X, Y, batches, model
from tests.support.jobs import keras, layers

Dataset = tf.data.Dataset


def identify(built=None, callbacks=(), **arguments):
    arrays = {} if "x" in arguments else {"x": X, "y": Y}
    return Job(
        built or model(), arrays | arguments, list(callbacks), EarlierDigests(), Path("backups")
    )


def compiled(*middle, optimizer="sgd", loss="mse", **options):
    built = model(*middle)
    built.compile(optimizer, loss, jit_compile=False, **options)
    return {"built": built}


def changed(array, n):
    """Returns a copy in which one element, in a row that no sample would pick, is `n`."""
    copy = array.copy()
    copy.flat[-7] = n
    return copy


def frozen(n):
    built = model(layers.Dense(4, trainable=False))
    built.set_weights([changed(built.get_weights()[0], n), *built.get_weights()[1:]])
    return {"built": built}


def imported(source):
    module = types.ModuleType("imported")
    exec(source, vars(module))
    return module


def vocabulary(n):
    words = layers.TextVectorization(output_sequence_length=4, vocabulary=["a", "b"][:: 3 - 2 * n])
    return {"x": batches().map(lambda x, y: (x * tf.cast(words(["a b"]), "float32"), y))}


def in_a_file(content):
    """Writes it again at the same place, but for the temporary folder's name."""
    path = Path(tempfile.mkdtemp(), "data")
    path.write_text(content)
    return str(path)


def read_from_a_folder(n):
    folder = str(Path(in_a_file(str(n))).parent)
    paths = Dataset.from_tensors(folder).map(lambda it: tf.io.read_file(it + "/data"))
    return {"x": paths.map(lambda text: (X * tf.strings.to_number(text), Y))}


def generated(n):
    yield from [(X * n, Y)] * 3


class Batches(keras.utils.Sequence):
    def __init__(self, x):
        super().__init__()
        self.x, self.served, self.made = x, 0, time.time()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.served += 1
        return self.x + 0 * np.random.normal(), Y


class Decay(keras.callbacks.Callback):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.began, self.log = factor, time.time(), f"runs/{uuid.uuid4()}"

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = self.factor**epoch
        print(self.log, time.time() - self.began)


SHARED = types.SimpleNamespace(noise=0.0)


class Curriculum(keras.callbacks.Callback):
    def __init__(self, pace):
        super().__init__()
        self.pace = pace

    def on_epoch_end(self, epoch, logs=None):
        SHARED.noise = self.pace * epoch


class Watches(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.token = os.urandom(8)

    def on_epoch_end(self, epoch, logs=None):
        self.last = (self.token, self.model.name, logs["loss"])


def distributed(n):
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        return compiled(loss=keras.losses.Huber(n / 2))


def wired(n):
    inputs = keras.Input((4,))
    pair = [layers.Dense(4)(inputs), inputs]
    built = keras.Model(inputs, layers.Subtract()(pair[:: 3 - 2 * n]))
    built.compile("sgd", "mse", run_eagerly=True)
    return {"built": built}


SPECS = (tf.TensorSpec([None, 4]),) * 2
callbacks, optimizers = keras.callbacks, keras.optimizers
TRACED = {
    "a schedule": lambda n: compiled(
        optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(n / 8, 9))
    ),
    "a loss's closure": lambda n: compiled(loss=lambda y, p: tf.reduce_mean((y - p) ** 2) * n),
    "a captured constant": lambda n: compiled(layers.Lambda(lambda x: x + changed(X, n)[-2])),
    "frozen weights": frozen,
    "an initializer to come": lambda n: {
        "built": model(layers.Dense(4, bias_initializer=keras.initializers.Constant(n)), shape=None)
    },
    "one element": lambda n: {"x": changed(X, n), "y": Y},
    "a data set's tensors": lambda n: {
        "x": Dataset.from_tensor_slices((changed(X, n), Y)).shuffle(9).batch(8)
    },
    "a data set's file": lambda n: {
        "x": tf.data.TextLineDataset(in_a_file(str(n))).map(
            lambda it: (X * tf.strings.to_number(it), Y)
        )
    },
    "a generator": lambda n: {"x": generated(n)},
    "a Sequence": lambda n: {"x": Batches(changed(X, n))},
    "validation data": lambda n: {"validation_data": (changed(X, n), Y)},
    "patience": lambda n: {"callbacks": [callbacks.EarlyStopping(patience=n)]},
    "an own callback": lambda n: {"callbacks": [Decay(n / 4), Watches()]},
    "a rate as text": lambda n: {
        "callbacks": [callbacks.LearningRateScheduler(lambda _, rate, to=f"0.00{n}": float(to))]
    },
    "a callback that sets a shared value": lambda n: {"callbacks": [Curriculum(n)]},
    "an imported schedule": lambda n: {
        "callbacks": [callbacks.LearningRateScheduler(imported(f"def f(e): return {n} / 9").f)]
    },
}
MORE_TRACED = {
    "a rate": lambda n: compiled(optimizer=optimizers.Adam(n / 8)),
    "an accumulator": lambda n: compiled(optimizer=optimizers.Adagrad(initial_accumulator_value=n)),
    "clipping": lambda n: compiled(optimizer=optimizers.Adam(clipnorm=n)),
    "a loss's argument": lambda n: compiled(loss=keras.losses.Huber(n / 2)),
    "a regularizer": lambda n: compiled(
        layers.Dense(4, kernel_regularizer=keras.regularizers.L2(n))
    ),
    "dropout": lambda n: compiled(layers.Dropout(n / 4)),
    "a recurrent layer": lambda n: compiled(
        layers.Reshape((2, 2)), layers.LSTM(4, ["tanh", "relu"][n - 1])
    ),
    "a metric": lambda n: compiled(metrics=[keras.metrics.Precision(n / 4), keras.metrics.AUC()]),
    "a py_function": lambda n: compiled(
        layers.Lambda(
            lambda x: x + tf.reshape(tf.py_function(lambda: n / 2, [], "float32"), []),
            output_shape=(4,),
        )
    ),
    "class weights": lambda n: {"class_weight": {0: 1.0, 1: n / 2}},
    "sample weights": lambda n: {"sample_weight": changed(X[:, 0], n)},
    "a table": lambda n: {"x": pd.DataFrame(changed(X, n)), "y": pd.DataFrame(Y)},
    "a sparse matrix": lambda n: {"validation_data": (scipy.sparse.csr_matrix(changed(X, n)), Y)},
    "a tensor": lambda n: {"x": tf.constant(changed(X, n)), "y": tf.constant(Y)},
    "a map": lambda n: {
        "x": batches().map(lambda x, y: (x * n, y)).prefetch(random.SystemRandom().randint(1, 99))
    },
    "an inner data set": lambda n: {
        "x": (lambda inner: Dataset.range(2).flat_map(lambda _: inner))(batches().take(n))
    },
    "a shuffle's seed": lambda n: {"x": batches().shuffle(3, seed=n)},
    "a vocabulary": vocabulary,
    "a folder": read_from_a_folder,
    "from_generator": lambda n: {
        "x": Dataset.from_generator(lambda: generated(n), output_signature=SPECS)
    },
    "a lambda callback": lambda n: {
        "callbacks": [callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(score=n))]
    },
}
UNTRACED = {
    "an eager step": lambda n: compiled(loss=lambda y, p: (y - p) ** 2 * n, run_eagerly=True)
}
MORE_UNTRACED = {
    "an eager schedule": lambda n: compiled(
        optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(n / 8, 9)), run_eagerly=True
    ),
    "an eager layer": lambda n: compiled(
        layers.Dense(4, kernel_regularizer=keras.regularizers.L2(n)), run_eagerly=True
    ),
    "eager wiring": wired,
    "a strategy": distributed,
}


def cases(table, *marks):
    is_traced = table in (TRACED, MORE_TRACED)
    return [pytest.param(make, is_traced, id=name, marks=marks) for name, make in table.items()]


@pytest.mark.parametrize(
    ("make", "is_traced"),
    cases(TRACED)
    + cases(UNTRACED)
    + cases(MORE_TRACED, pytest.mark.sweep)
    + cases(MORE_UNTRACED, pytest.mark.sweep),
)
def test_a_job_is_known_by_what_it_computes(make, is_traced, tmp_path, monkeypatch):
    def job(n):
        keras.utils.set_random_seed(0)
        return identify(**make(n))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first = job(1)
    state = State(**first.digests, files=first.files.digests(), epoch=1)

    assert bool(first.step.digest) == is_traced
    assert job(1).difference_from(state, ignore_start=False) is None
    assert job(2).difference_from(state, ignore_start=False)


class Lazy:
    """No Keras object, so only the code that uses it leads to it."""

    layer, calls, generator = None, 0, np.random.default_rng(0)


class Meddles(keras.Model):
    def __init__(self):
        super().__init__()
        self.helper, self.wide = Lazy(), layers.Dense(2**20)

    def call(self, x):
        Lazy.calls += 1
        self.helper.noise = Lazy.generator.normal() + np.random.normal() + random.random()
        return self.wide(x)[:, :4] + self.helper.noise


def test_identifying_a_job_changes_nothing_and_takes_no_memory(pool):
    def random_states():
        return random.getstate(), str(np.random.get_state()), Lazy.generator.bit_generator.state

    built, data = Meddles(), Batches(X)
    built.compile("adam", "mse", jit_compile=False)
    before = random_states()
    with pool.leaving(2):  # The weights would take 20 MiB.
        assert identify(built, x=data).step.digest
        job = identify(built, x=generated(2))

    assert random_states() == before
    assert (data.served, Lazy.calls, vars(built.helper)) == (0, 0, {})
    assert not built.wide.built and not built.wide.weights
    assert [x[0, 0] for x, _ in job.arguments["x"]] == [2 * X[0, 0]] * 3
    assert np.isfinite(built.fit(X, Y, verbose=0).history["loss"][0])
