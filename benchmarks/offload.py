"""What offload costs in time and in bytes moved, and a large model trained in little memory.

python -m benchmarks.offload [time] [resnet152] [--xla] [--rounds N]
"""

import argparse
import logging
from collections import deque
from functools import partial

from benchmarks.device import MIB, Device, in_a_new_process  # Configures TensorFlow, so first.

# isort: split
import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.arms import take_turns, training_arm
from benchmarks.models import CLASSES, keras, layers
from benchmarks.timing import guarded_fit, plain_fit, row, table
from oomguard._execution.offload.streaming import StreamedUpdate
from oomguard._ir.program import Space
from oomguard._patching import intercepted
from oomguard._sizes import format_size

# What copies reach in practice on 16 lanes of PCIe 4, whose nominal rate is 31.5 GB/s.
PCIE_BYTES_PER_SECOND = 25e9
DEPTH = 24
# The layers' width, the batch size, and the memory to spare as a multiple of the weights.
JOBS = ((640, 640, 1.3), (640, 640, 0.2), (768, 384, 0.2))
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


def time_one(width, size, spare, options):
    """The cap leaves the activations what they need, and `spare` times the weights."""
    device, updates = Device(), deque(maxlen=1)
    model, batch = build(partial(stack, width), options.xla), next(iter(batches((size, width), 1)))
    footprint = oomguard.estimate(model, batch_size=size)

    def loss_of(x, y):
        return model.loss(y, model(x, training=True))

    def arm(name, cap=None):
        return training_arm(name, loss_of, model.trainable_weights, adamw(), options.xla, cap)

    def watch(call, update, gradients):
        updates.append(update)
        return call(update, gradients)

    plain = arm("plain")
    guarded = arm("guarded", 1.1 * footprint.activations + spare * footprint.parameters)
    with intercepted(StreamedUpdate, "__call__", watch):
        take_turns([plain, guarded], device, batch, options.rounds)

    report = guarded.step.report
    assert report.exact and (options.xla or not report.failed_allocations)
    if not updates:
        print(f"Width {width} needed no offload with {spare} times its weights to spare.")
        return
    offload, up = report.plan.offload, updates[-1].runner.moved[Space.DEVICE]
    down = updates[-1].runner.moved[Space.HOST] + footprint.gradients * offload.gradients
    what = f"{offload.slot_bytes / MIB:.0f} MiB of slots" + ", gradients" * offload.gradients
    times = plain.milliseconds(options.rounds), *guarded.against(plain, options.rounds)
    moved = *map(format_size, (up, down)), f"{1000 * (up + down) / PCIE_BYTES_PER_SECOND:.1f} ms"
    row(
        width,
        size,
        what,
        report.failed_allocations,
        *times,
        *moved,
    )


def timed(device, options):
    columns = (
        "Offloaded",
        "Failed allocations",
        "Plain step",
        "Processor time",
        "Wall time",
    )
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
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--xla", action="store_true")
    options = parser.parse_args()
    device = Device()
    print(device)
    for name in options.sections or sections:
        sections[name](device, options)


if __name__ == "__main__":
    main()
