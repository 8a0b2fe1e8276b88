"""What offload costs in time and in bytes moved, and a large model trained in little memory.

python -m benchmarks.offload [time] [resnet152] [--xla] [--rounds N]
"""

import argparse
import logging
from collections import deque
from functools import partial
from time import perf_counter, process_time

from benchmarks.device import MIB, Device, in_a_new_process  # Configures TensorFlow, so first.

# isort: split
import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.models import CLASSES, keras, layers
from benchmarks.timing import guarded_fit, plain_fit, row, table
from oomguard._execution.offload.streaming import StreamedUpdate
from oomguard._patching import intercepted
from oomguard._sizes import format_size

# What copies reach in practice on 16 lanes of PCIe 4, whose nominal rate is 31.5 GB/s.
PCIE_BYTES_PER_SECOND = 25e9
DEPTH = 24
# The layers' width, the batch size, and the memory to spare as a multiple of the weights.
JOBS = ((640, 640, 1.3), (640, 640, 0.2), (768, 384, 0.2))
STEPS = 10
logging.getLogger("oomguard").setLevel(logging.WARNING)


def adamw():
    return keras.optimizers.AdamW(1e-4, epsilon=1e-4, global_clipnorm=1.0)


def stack(width):
    x = inputs = keras.Input((width,))
    for _ in range(DEPTH):
        x = x + layers.Dense(width, "tanh")(x)
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def build(network, xla):
    keras.utils.set_random_seed(0)
    model = network()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(adamw(), loss, jit_compile=xla)
    return model


def batches(shape, count):
    random = np.random.default_rng(0)
    x, y = random.random(shape, np.float32), random.integers(CLASSES, size=shape[0])
    return tf.data.Dataset.from_tensors((x, y)).repeat(count)


def flat(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])


def step_seconds(fit, model, data):
    """Returns the median step's processor time and wall time."""
    starts = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: starts.append((process_time(), perf_counter()))
    )
    fit(model, data, callbacks=[watch])
    return np.median(np.diff(starts[3:], axis=0), axis=0)


def time_one(width, size, spare, options):
    """Times plain Keras and oomguard in turns. The control is one plain run against the next.

    The cap leaves the activations what they need, and `spare` times the weights.
    """
    device, data, updates = Device(), batches((size, width), STEPS), deque(maxlen=1)
    new_model = partial(build, partial(stack, width), options.xla)
    plain = new_model()
    footprint = oomguard.estimate(plain, batch_size=size)
    free = 1.1 * footprint.activations + spare * footprint.parameters

    def watch(call, update, gradients):
        updates.append(update)
        return call(update, gradients)

    around, guarded = [step_seconds(plain_fit, plain, data)], []
    for _ in range(options.rounds):
        updates.clear()
        model = new_model()
        with device.leaving(free, blocks=512), intercepted(StreamedUpdate, "__call__", watch):
            guarded.append(step_seconds(guarded_fit, model, data))
        around.append(step_seconds(plain_fit, plain, data))
    before, after = np.array(around[:-1]), np.array(around[1:])
    ratios, control = np.median([2 * np.array(guarded) / (before + after), after / before], axis=1)

    offload = model.history.report.plan.offload
    up = updates[-1].bytes_to_device
    down = updates[-1].bytes_to_host + footprint.gradients * offload.gradients
    what = f"{offload.slot_bytes / MIB:.0f} MiB of slots" + ", gradients" * offload.gradients
    times = [f"{it:.2f} ({noise:.2f})" for it, noise in zip(ratios, control, strict=True)]
    moved = *map(format_size, (up, down)), f"{1000 * (up + down) / PCIE_BYTES_PER_SECOND:.1f} ms"
    row(
        width, size, what, offload.lanes, f"{1000 * np.median(before[:, 1]):.0f} ms", *times, *moved
    )


def timed(device, options):
    columns = "Offloaded", "Lanes", "Plain step", "Processor time (control)", "Wall time (control)"
    moved = "To the device", "To the host", "Over PCIe 4, calculated"
    table("Time", "Width", "Batch", *columns, *moved)
    for job in JOBS:
        in_a_new_process(time_one, *job, options)


def resnet152(device, options):
    """Two steps with memory to spare, and then in 1.6 times the size of the weights."""
    shape = (4, 64, 64, 3)

    def network():
        # BatchNorm is frozen, as is usual in fine-tuning with a small batch.
        options = {"weights": None, "input_shape": shape[1:], "classifier_activation": None}
        model = keras.applications.ResNet152(**options)
        for layer in model.layers:
            layer.trainable = not isinstance(layer, layers.BatchNormalization)
        return model

    model, data = build(network, options.xla), batches(shape, 2)
    initial, count = flat(model), model.count_params()
    plain_fit(model, data)
    reference = flat(model)
    del model
    with device.leaving(1.6 * initial.nbytes):
        model = build(network, options.xla)
        report = guarded_fit(model, data).report
    distance = np.linalg.norm(flat(model) - reference) / np.linalg.norm(reference - initial)
    table("ResNet152", "Parameters", "Weights", "Exact", "Failed allocations", "Distance")
    outcome = report.exact, report.failed_allocations, f"{distance:.1e}"
    row(count, format_size(initial.nbytes), *outcome)
    print(report)


def main():
    sections = {"time": timed, "resnet152": resnet152}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--xla", action="store_true")
    options = parser.parse_args()
    device = Device()
    print(device)
    for name in options.sections or sections:
        sections[name](device, options)


if __name__ == "__main__":
    main()
