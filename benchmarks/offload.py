"""What offload costs in time and in bytes moved, and a large model trained in little memory.

python -m benchmarks.offload [time] [resnet152] [--xla] [--rounds N]
"""

import argparse
import gc
import logging
import time
from contextlib import nullcontext
from functools import partial

from benchmarks.device import MIB, Device  # Configures TensorFlow, so it goes first.

# isort: split
import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.models import CLASSES, keras, layers
from benchmarks.timing import guarded_fit, interleaved, plain_fit, row, table
from oomguard._execution.offload.streaming import StreamedUpdate
from oomguard._patching import intercepted
from oomguard._sizes import format_size

# What copies reach in practice on 16 lanes of PCIe 4, whose nominal rate is 31.5 GB/s.
PCIE_BYTES_PER_SECOND = 25e9
DEPTH, WIDTH = 24, 512


def adamw():
    return keras.optimizers.AdamW(1e-4, epsilon=1e-4, global_clipnorm=1.0)


def stack():
    x = inputs = keras.Input((WIDTH,))
    for _ in range(DEPTH):
        x = x + layers.Dense(WIDTH, "tanh")(x)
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


def step_seconds(clock, fit, model, data, memory):
    starts = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: starts.append(clock())
    )
    with memory():
        fit(model, data, callbacks=[watch])
    return np.median(np.diff(starts[1:]))


def timed(device, options):
    """Activations get the memory that they need, so that only offload is timed."""
    columns = "Batch", "Offloaded", "Plain step", "Processor time", "Control", "Wall time"
    table("Time", *columns, "To the device", "To the host", "Over PCIe 4, calculated")
    plain, control = build(stack, options.xla), build(stack, options.xla)
    weights = flat(plain).nbytes
    for size, policy in ((512, "slots"), (512, "gradients"), (2048, "slots")):
        model, data = build(stack, options.xla), batches((size, WIDTH), 6)
        activations = oomguard.estimate(model, batch_size=size).activations
        free = activations * 1.3 + weights * (0.3 if policy == "slots" else 0)
        memory = partial(device.leaving, free)
        updates = []

        def watch(call, update, gradients, updates=updates):
            updates.append(update)
            call(update, gradients)

        with memory(), intercepted(StreamedUpdate, "__call__", watch):
            offload = guarded_fit(model, data.take(1)).report.plan.offload
        arms = [(plain_fit, it, data, nullcontext) for it in (plain, control)]
        arms.append((guarded_fit, model, data, memory))
        (_, *ratios), (median, wall, _) = (
            interleaved(options.rounds, *(partial(step_seconds, clock, *arm) for arm in arms))
            for clock in (time.process_time, time.perf_counter)
        )
        up, down = updates[0].bytes_to_device, updates[0].bytes_to_host
        down += weights * offload.gradients
        what = f"{offload.slot_bytes / MIB:.0f} MiB of slots" + ", gradients" * offload.gradients
        moved = map(format_size, (up, down))
        over_pcie = f"{1000 * (up + down) / PCIE_BYTES_PER_SECOND:.1f} ms"
        row(size, what, f"{1000 * median:.0f} ms", *ratios, wall, *moved, over_pcie)
        del model, arms, updates, watch
        gc.collect()


def resnet152(device, options):
    """Two steps with memory to spare, and then in 1.6 times the size of the weights."""
    shape = (4, 64, 64, 3)
    network = partial(
        keras.applications.ResNet152,
        weights=None,
        input_shape=shape[1:],
        classifier_activation=None,
    )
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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--xla", action="store_true")
    options = parser.parse_args()
    logging.getLogger("oomguard").setLevel(logging.WARNING)
    device = Device()
    print(device)
    for name in options.sections or sections:
        sections[name](device, options)


if __name__ == "__main__":
    main()
