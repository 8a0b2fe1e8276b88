"""Small Keras jobs with large activations, and ways to compare two runs of one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._compat.keras.version import keras

layers = keras.layers
KERAS3 = hasattr(keras, "ops")
only_keras3 = pytest.mark.skipif(not KERAS3, reason="needs Keras 3")
only_keras2 = pytest.mark.skipif(KERAS3, reason="needs Keras 2")

REACTIVE = oomguard.Policy(plan_ahead=False)

# A batch's hidden layer takes 6 MiB, and a step holds at least two of them at once.
SAMPLES, BATCH, LENGTH, WIDTH = 230, 97, 64, 256
TIGHT_MIB = 11.5
GUARD_KEYS = {"peak_memory_mib", "pieces"}


def sequences(samples=SAMPLES, seed=0):
    """Inputs, and one of three classes for each."""
    x = np.random.default_rng(seed).normal(size=(samples, LENGTH, 4)).astype("float32")
    y = x[:, :, :3].mean(axis=1).argmax(axis=1)
    return x + y[:, None, None].astype("float32") / 2, y


def tokens(samples=SAMPLES):
    """Padded text, from empty to full length and sorted by it, with a tag for each token."""
    x = np.random.default_rng(0).integers(1, 50, size=(samples, LENGTH))
    lengths = np.concatenate([np.linspace(-8, LENGTH, BATCH)] * 3)[:samples]
    x[np.arange(LENGTH) >= lengths[:, None]] = 0
    return x, x % 3


def hidden(inputs, **options):
    return layers.Dense(WIDTH, activation="tanh", **options)(inputs)


def classify(features):
    pooled = layers.GlobalAveragePooling1D()(features)
    return layers.Dense(3, activation="softmax", dtype="float32")(pooled)


def compiled(model, optimizer=None, loss="sparse_categorical_crossentropy", **options):
    options.setdefault("metrics", ["accuracy"])
    options.setdefault("jit_compile", False)
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.9), loss, **options)
    return model


def classifier(*args, middle=hidden, kind=keras.Model, **options):
    inputs = keras.Input((None, 4))
    return compiled(kind(inputs, classify(middle(inputs))), *args, **options)


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.wide = layers.Dense(WIDTH, activation="tanh")
        self.head = layers.Dense(3, activation="softmax")

    def call(self, x):
        return self.head(tf.reduce_mean(self.wide(x), axis=1))


def arrays(**extra):
    x, y = sequences()
    return {"x": x, "y": y, "batch_size": BATCH, "shuffle": False, **extra}


def batches():
    x, y = sequences()
    return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, SAMPLES, BATCH)]


@dataclass
class Job:
    """A model and `fit`'s arguments, both made afresh for each run."""

    build: Callable = classifier
    data: Callable = arrays
    options: dict = field(default_factory=dict)
    updates: int | None = None

    def model(self):
        keras.utils.set_random_seed(0)
        return self.build()

    def arguments(self, **extra):
        return {"epochs": 2, "verbose": 0, **self.data(), **self.options, **extra}

    def plain(self, **extra):
        model = self.model()
        return Run(model, model.fit(**self.arguments(**extra)))

    def guarded(self, policy=None, **extra):
        model = self.model()
        return Run(model, oomguard.fit(model, **self.arguments(**extra), policy=policy))

    def initial_weights(self):
        model = self.model()
        if not model.built:
            model(self.data()["x"][:1])
        return flat(model.trainable_weights)

    def assert_plain_fails(self, **extra):
        with pytest.raises(tf.errors.ResourceExhaustedError, match="allocat"):
            self.plain(**extra)

    def distance(self, run, reference):
        """‖w − w_ref‖ / ‖w_ref − w_initial‖."""
        return distance(run.weights, reference.weights, self.initial_weights())

    def assert_same(self, run, reference, tolerance=1e-3):
        assert self.distance(run, reference) < tolerance
        assert run.history.keys() - GUARD_KEYS == reference.history.keys()
        for key, values in reference.history.items():
            np.testing.assert_allclose(run.history[key], values, rtol=tolerance, err_msg=key)
        assert run.iterations == (self.updates or reference.iterations)


class Run:
    def __init__(self, model, history):
        self.model, self.history = model, history.history
        self.report = getattr(history, "report", None)
        self.weights = flat(model.trainable_weights)
        self.iterations = int(model.optimizer.iterations.numpy())

    def actions(self, phase=None):
        return [event.action for event in self.report.events if phase in (None, event.phase)]


def codes(items):
    """Of events or of caveats."""
    return [item.code for item in items]


def flat(variables):
    return np.concatenate([np.ravel(variable.numpy()).astype("float64") for variable in variables])


def distance(weights, reference, initial):
    return np.linalg.norm(weights - reference) / np.linalg.norm(reference - initial)


def all_state(model):
    """Weights, moving statistics, seeds, slots, counters and metrics."""
    optimizer = model.optimizer.variables
    slots = optimizer() if callable(optimizer) else optimizer
    tallies = [variable for metric in model.metrics for variable in metric.variables]
    return flat([*model.variables, *slots, *tallies])


def on_batch(number, action):
    """A callback that calls `action()` ahead of the run's training batch `number`, from 0."""
    seen = iter(range(10**6))
    return keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: action() if next(seen) == number else None
    )


def export(model, folder):
    """Writes a SavedModel in the way that is usual for this Keras."""
    if KERAS3:
        model.export(str(folder), verbose=False)
    else:
        tf.saved_model.save(model, str(folder))
