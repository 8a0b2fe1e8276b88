"""What two passes cost in time and memory, and how long the analysis takes.

python -m benchmarks.two_pass [--rounds N] [JOB ...]
"""

import argparse
import itertools
import logging
import time

from benchmarks.device import MIB, Device, in_a_new_process  # Configures TensorFlow, so first.

# isort: split

import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.arms import Arm, take_turns, training_arm
from benchmarks.models import VOCABULARY, unet
from benchmarks.timing import plain_fit, row, table
from oomguard._coupling.partition import partition
from oomguard._execution.collector import collector_paused
from oomguard._runtime.read import read_function
from tests.support.jobs import distance, flat, keras, layers
from tests.support.losses import clip, dice, info_nce

IMAGE = (32, 32, 3)
logging.getLogger("oomguard").setLevel(logging.CRITICAL)


def encoder(*body):
    head = [layers.GlobalAveragePooling2D(), layers.Dense(32)]
    return keras.Sequential([keras.Input(IMAGE), *body, *head])


def dense():
    """It works on each pixel alone."""
    return encoder(*(layers.Dense(96, "relu") for _ in range(3)))


def convnet():
    return encoder(*(layers.Conv2D(48, 3, padding="same", activation="relu") for _ in range(4)))


def text_encoder():
    x = tokens = keras.Input((128,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 128)(x)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(32)(layers.GlobalAveragePooling1D()(x)))


# The network, its loss and the batch size.
JOBS = {
    "dense-32": (dense, info_nce, 32),
    "dense-256": (dense, info_nce, 256),
    "convnet": (convnet, info_nce, 256),
    "transformer": (text_encoder, clip, 64),
    "unet": (lambda: unet((128, 128, 3)), dice, 64),
}


def build():
    keras.utils.set_random_seed(0)
    model = dense()
    model.compile(keras.optimizers.SGD(0.1), info_nce, jit_compile=False)
    return model


def batches(size, steps):
    images = np.random.default_rng(0).normal(size=(size, *IMAGE)).astype("float32")
    return tf.data.Dataset.from_tensors((images, np.zeros(size, "float32"))).repeat(steps)


def speed(name, xla, rounds):
    device, (network, loss, size) = Device(), JOBS[name]
    keras.utils.set_random_seed(0)
    model, random = network(), np.random.default_rng(0)
    [inputs], shape = model.inputs, (size, *model.input_shape[1:])
    x = random.integers(VOCABULARY, size=shape) if len(shape) == 2 else random.normal(size=shape)
    y = random.integers(2, size=(size, *model.output_shape[1:]))
    batch = tf.constant(x, inputs.dtype), tf.constant(y, tf.float32)

    def loss_of(x, y):
        return tf.reduce_mean(loss(y, model(x, training=True)))

    def arm(cap=None):
        optimizer = keras.optimizers.SGD(1e-3)
        return training_arm(name, loss_of, model.trainable_weights, optimizer, xla, cap)

    plain, forward = arm(), Arm(name, tf.function(loss_of, autograph=False, jit_compile=xla))
    take_turns([plain], device, batch, rounds=0)
    guarded = arm(np.median(plain.peaks) / 4)
    take_turns([plain, forward, guarded], device, batch, rounds)
    report = guarded.step.report
    assert report.plan.two_pass and report.exact
    sizes = size, report.micro_batch_size, report.failed_allocations
    ratios = forward.against(plain, rounds)[1], *guarded.against(plain, rounds)
    row(name, "on" if xla else "off", *sizes, plain.milliseconds(rounds), *ratios)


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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=21, help="timed steps for each arm")
    options = parser.parse_args()
    print(device := Device())
    columns = "Batch", "Micro-batch", "Failed allocations", "Plain step", "Its forward pass"
    table("With a quarter of the memory", "Job", "XLA", *columns, "Processor time", "Wall time")
    for name, xla in itertools.product(options.names or JOBS, (False, True)):
        in_a_new_process(speed, name, xla, options.rounds)
    if options.names:
        return
    print(
        "\nResNet50: {:.2f} s to read the graph, {:.2f} s to partition".format(*analysis_seconds())
    )
    table("One budget", "Batch", "Plain peak", "Too large", "Micro-batch", "Exact", "Distance")
    budget = memory(device, 256, None)
    memory(device, 64, budget)


if __name__ == "__main__":
    main()
