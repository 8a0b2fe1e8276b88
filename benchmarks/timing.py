"""The jobs that the speed comparisons share, and how their arms are timed and printed."""

import gc
import statistics
import time
from dataclasses import replace

import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.models import MODELS, keras

# A model of each kind, as a case and a batch size for long steps and for short ones.
KINDS = {
    "convnet": ((MODELS["convnet"], 8), (replace(MODELS["convnet"], input_shape=(22, 22, 1)), 1)),
    "transformer": (
        (MODELS["transformer"], 8),
        (replace(MODELS["transformer"], input_shape=(2,), vocabulary=9), 1),
    ),
    "recurrent": ((MODELS["lstm"], 32), (replace(MODELS["lstm"], input_shape=(2, 4)), 1)),
}


def build(case, xla):
    keras.utils.set_random_seed(0)
    return case.build(case.input_shape, xla)


def dataset(case, batch_size, steps):
    x, y = case.data(batch_size)
    return tf.data.Dataset.from_tensors(x if y is None else (x, y)).repeat(steps)


def plain_fit(model, *data, **options):
    return model.fit(*data, verbose=0, shuffle=False, **options)


def guarded_fit(model, *data, **options):
    return oomguard.fit(model, *data, verbose=0, shuffle=False, **options)


def on(fit, data, model):
    return fit(model, data)


def seconds(call, *arguments, **options):
    gc.collect()
    start = time.process_time()
    call(*arguments, **options)
    return time.process_time() - start


def step_seconds(fit, model, data):
    """Times the steps of a short run, leaving out its start."""
    starts = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: starts.append(time.process_time())
    )
    fit(model, data, callbacks=[clock])
    return np.diff(starts[2:]).mean()


def interleaved(rounds, plain, control, guarded):
    """Returns the plain arm's median seconds, and the others' ratios to it as text."""
    arms, times = [plain, control, guarded], [[], [], []]
    for turn in range(rounds):
        for index in np.roll(range(3), turn):
            times[index].append(arms[index]())
    ratios = [np.percentile(np.divide(other, times[0]), (50, 25, 75)) for other in times[:0:-1]]
    texts = ["{:.2f} ({:.2f} to {:.2f})".format(*quartiles) for quartiles in ratios]
    return statistics.median(times[0]), *texts


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))
