"""What two passes cost in time and memory, and how long the analysis takes.

python -m benchmarks.two_pass

Times are processor time. The model has dense layers on each pixel, and a contrastive loss.
"""

import itertools
import logging
import statistics
import time

from benchmarks.device import MIB, Device  # Configures TensorFlow, so it goes first.

# isort: split

import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.timing import guarded_fit, plain_fit, row, table
from oomguard._coupling.partition import partition
from oomguard._execution.collector import collector_paused
from oomguard._footprint.program import read_function
from tests.support.jobs import distance, flat, keras, layers
from tests.support.losses import info_nce

IMAGE, BATCHES, ROUNDS, STEPS = (32, 32, 3), (32, 256), 7, 9


def build(xla=False):
    keras.utils.set_random_seed(0)
    # On a CPU, the gradient of a convolution takes 27 MiB of scratch space at any batch size.
    per_pixel = [layers.Dense(96, "relu") for _ in range(3)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(32)]
    model = keras.Sequential([keras.Input(IMAGE), *per_pixel, *head])
    model.compile(keras.optimizers.SGD(0.1), info_nce, jit_compile=xla)
    return model


def batches(size, steps):
    images = np.random.default_rng(0).normal(size=(size, *IMAGE)).astype("float32")
    return tf.data.Dataset.from_tensors((images, np.zeros(size, "float32"))).repeat(steps)


def step_time(fit, model, data):
    starts = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: starts.append(time.process_time())
    )
    history = fit(model, data, callbacks=[clock])
    # The second step is measured, and the third may be planned again from that.
    return np.median(np.diff(starts[3:])), history


def speed(device, size, xla):
    data, plain, guarded = batches(size, STEPS), build(xla), build(xla)
    peak = device.peak(lambda: build(xla), lambda model: plain_fit(model, data.take(1)))
    ratios = []
    for _ in range(ROUNDS):
        whole, _ = step_time(plain_fit, plain, data)
        with device.leaving(peak / 4):
            split, history = step_time(guarded_fit, guarded, data)
        ratios.append(split / whole)
    assert history.report.plan.two_pass and history.report.exact
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    step = f"{1000 * whole:.0f} ms"
    row(size, "on" if xla else "off", step, history.report.micro_batch_size, spread)


def memory(device, size, budget):
    data, reference, model = batches(size, 1), build(), build()
    initial = flat(model.weights)
    peak = device.peak(build, lambda model: plain_fit(model, data))
    plain_fit(reference, data)
    with device.leaving(budget or peak / 32):
        report = oomguard.fit(model, data, verbose=0, shuffle=False).report
    error = distance(flat(model.weights), flat(reference.weights), initial)
    times = peak / (budget or peak / 32)
    row(
        size,
        f"{peak / MIB:.0f} MiB",
        f"{times:.0f}×",
        report.micro_batch_size,
        report.exact,
        f"{error:.0e}",
    )
    return peak / 32


@collector_paused()  # As it is while a guarded step is planned.
def analysis_seconds():
    """Reading the traced step and partitioning it. Any guarded run has made the trace."""
    model = keras.applications.ResNet50(weights=None)
    loss = keras.losses.SparseCategoricalCrossentropy()

    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        return value, tape.gradient(value, model.trainable_weights)

    specs = tf.TensorSpec([None, 224, 224, 3]), tf.TensorSpec([None], tf.int32)
    graph = tf.function(step, autograph=False).get_concrete_function(*specs).graph
    start = time.process_time()
    program = read_function(graph, compiled=False)
    read = time.process_time()
    partition(program, [(32, 224, 224, 3), (32,)], 32)
    return read - start, time.process_time() - read


def main():
    logging.getLogger("oomguard").setLevel(logging.CRITICAL)
    print(device := Device())
    print(
        "\nResNet50: {:.2f} s to read the graph, {:.2f} s to partition".format(*analysis_seconds())
    )
    table("With a quarter of the memory", "Batch", "XLA", "Plain step", "Micro-batch", "Time")
    for size, xla in itertools.product(BATCHES, (False, True)):
        speed(device, size, xla)
    table("One budget", "Batch", "Plain peak", "Too large", "Micro-batch", "Exact", "Distance")
    budget = memory(device, 256, None)
    memory(device, 64, budget)


if __name__ == "__main__":
    main()
