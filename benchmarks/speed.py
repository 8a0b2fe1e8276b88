"""What guarding costs, as ratios of processor time from one interleaved run.

python -m benchmarks.speed [fits] [too-large] [profile] [refit] [growth] [OPTIONS]

Each ratio is the median of its rounds, with their quartiles. The control, plain against plain,
shows how much of a ratio is noise. On a GPU, the GPU is used; elsewhere, a capped CPU allocator.
"""

import argparse
import itertools
import logging
from dataclasses import replace
from functools import partial

from benchmarks.device import MIB, Device  # Configures TensorFlow, so it goes first.

# isort: split
import numpy as np
import psutil
import tensorflow as tf

from benchmarks.models import CLASSES, MODELS, Case, keras
from benchmarks.timing import (
    KINDS,
    build,
    dataset,
    guarded_fit,
    interleaved,
    on,
    plain_fit,
    row,
    seconds,
    step_seconds,
    table,
)
from benchmarks.too_large import profile, refit, too_large
from oomguard._sizes import format_size

# Keras' own work takes most of this one's step, so a cost for each step shows most here.
SHORTEST = Case(
    lambda shape: keras.Sequential([keras.Input(shape), keras.layers.Dense(CLASSES)]), (8,), (1, 1)
)


def fits(device, options):
    columns = "Model", "XLA", "Plain step", "Time", "Control", "Plain peak", "Peak"
    table("Everything fits", *columns)
    kinds = KINDS | {"one layer": [(SHORTEST, 1)]}
    for (name, sizes), xla in itertools.product(kinds.items(), (False, True)):
        for case, batch_size in sizes:
            arms = [(fit, build(case, xla)) for fit in (plain_fit, plain_fit, guarded_fit)]
            warm_up = dataset(case, batch_size, 12)
            peaks = [
                device.peak(partial(build, case, xla), partial(on, fit, warm_up))
                for fit in (plain_fit, guarded_fit)
            ]
            for fit, model in arms:
                fit(model, warm_up)
            # Many short turns, since a shared machine changes speed from one second to the next.
            data = dataset(case, batch_size, int(0.06 / step_seconds(*arms[0], warm_up)) + 5)
            timed = [partial(step_seconds, fit, model, data) for fit, model in arms]
            median, *ratios = interleaved(10 * options.rounds, *timed)
            gradients = sum(weight.numpy().nbytes for weight in arms[0][1].trainable_weights)
            memory = format_size(peaks[0]), f"{peaks[1] / (peaks[0] + gradients):.2f}"
            row(name, "on" if xla else "off", f"{1000 * median:.1f} ms", *ratios, *memory)


def growth(device, options):
    table("Growth", "Larger job", "Time per step", "Control", "Process memory", "Traces")
    case = replace(MODELS["lstm"], input_shape=(4, 4))
    traces = []

    class Counting(keras.layers.Layer):
        def call(self, x):
            traces.append(tf.inside_function())
            return x

    def counted(shape):
        return keras.Sequential([keras.Input((None, 4)), Counting(), case.network(shape)])

    def lengths(count):
        """400 steps of lengths that average the same, whatever their `count`."""
        spread = np.resize(np.linspace(1, 200, count).round(), 400).astype(int)
        batch = lambda length: (tf.zeros([1, length, 4]), tf.zeros([1], tf.int32))  # noqa: E731
        return tf.data.Dataset.from_tensor_slices(spread).map(batch), 400

    def arrays(samples):
        return *case.data(samples), 4

    jobs = {
        "10× the steps": ((dataset(case, 4, 200), 200), (dataset(case, 4, 2000), 2000)),
        "10× the samples": ((*arrays(800), 200), (*arrays(8000), 2000)),
        # A shape that comes more than ten times gets a faster trace of its own.
        "200 input shapes, against 40": (lengths(40), lengths(200)),
    }
    for name, (small, large) in jobs.items():
        model = build(replace(case, network=counted), False)

        def per_step(*job, model=model):
            return seconds(guarded_fit, model, *job[:-1]) / job[-1]

        traces.clear()
        per_step(*small)
        before = psutil.Process().memory_info().rss
        arms = [partial(per_step, *job) for job in (small, small, large)]
        _, *ratios = interleaved(options.rounds, *arms)
        grown = (psutil.Process().memory_info().rss - before) / MIB
        row(name, *ratios, f"{grown:+.0f} MiB", sum(traces))


SECTIONS = {
    "fits": fits,
    "too-large": too_large,
    "profile": profile,
    "refit": refit,
    "growth": growth,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=30, help="the length of a too-large job")
    parser.add_argument("--grid", action="store_true", help="every model at every excess")
    parser.add_argument("--skip", type=int, default=0, help="how many too-large rows to leave out")
    options = parser.parse_args()
    logging.getLogger("oomguard").setLevel(logging.ERROR)
    device = Device()
    print(device)
    for name in options.sections or SECTIONS:
        SECTIONS[name](device, options)


if __name__ == "__main__":
    main()
