"""What two passes cost in time and memory, and how long the analysis takes.

python -m benchmarks.two_pass

Times are processor time. Each model has a contrastive loss. "dense" works on each pixel alone.
"""

import itertools
import logging
import statistics
import time
from functools import partial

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

IMAGE, ROUNDS, STEPS = (32, 32, 3), 7, 7
ENCODERS = {
    "dense": lambda: [layers.Dense(96, "relu") for _ in range(3)],
    "convnet": lambda: [layers.Conv2D(48, 3, padding="same", activation="relu") for _ in range(4)],
}
# On a CPU, a convolution's gradient takes 27 MiB of scratch space, which a small batch lacks.
JOBS = ("dense", 32), ("dense", 256), ("convnet", 256)


def build(xla=False, encoder="dense"):
    keras.utils.set_random_seed(0)
    head = [layers.GlobalAveragePooling2D(), layers.Dense(32)]
    model = keras.Sequential([keras.Input(IMAGE), *ENCODERS[encoder](), *head])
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


def forward_time(model, images):
    start = time.process_time()
    model.predict_on_batch(images)
    return time.process_time() - start


def speed(device, encoder, size, xla):
    new_model = partial(build, xla, encoder)
    data, plain, guarded = batches(size, STEPS), new_model(), new_model()
    peak = device.peak(new_model, lambda model: plain_fit(model, data.take(1)))
    images, _ = next(iter(data))
    steps, floors, ratios = [], [], []
    for _ in range(ROUNDS):
        steps.append(step_time(plain_fit, plain, data)[0])
        forward = statistics.median(forward_time(plain, images) for _ in range(3))
        with device.leaving(peak / 4):
            split, history = step_time(guarded_fit, guarded, data)
        floors.append(1 + forward / steps[-1])
        ratios.append(split / steps[-1])
    assert history.report.plan.two_pass and history.report.exact
    step, floor = f"{1000 * statistics.median(steps):.0f} ms", f"{statistics.median(floors):.2f}"
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    row(encoder, size, "on" if xla else "off", step, history.report.micro_batch_size, floor, spread)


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
    columns = "Batch", "XLA", "Plain step", "Micro-batch", "With one more forward pass", "Time"
    table("With a quarter of the memory", "Model", *columns)
    for job, xla in itertools.product(JOBS, (False, True)):
        speed(device, *job, xla)
    table("One budget", "Batch", "Plain peak", "Too large", "Micro-batch", "Exact", "Distance")
    budget = memory(device, 256, None)
    memory(device, 64, budget)


if __name__ == "__main__":
    main()
