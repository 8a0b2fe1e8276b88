"""What tiles cost: a U-Net on one image, with a sixteenth of the memory that it needs.

python -m benchmarks.tiling [--rounds N]

A time is the processor time of a first call of `predict` on a new model, tracing included.
"""

import argparse
import logging
import statistics
import time

from benchmarks.device import Device  # Configures TensorFlow, so it goes first.

# isort: split

import numpy as np

import oomguard
from benchmarks.timing import row, table
from benchmarks.u_net import keras, u_net
from oomguard._devices.memory import measure, reset_peak

EXCESS = 16
# The U-Net's levels and first width, and the image's height and width.
CASES = [(2, 16, 2001, 1777), (3, 16, 2501, 2399), (4, 16, 2501, 2399)]


def timed(predict, model, image, **options):
    start = time.process_time()
    result = predict(model, image, verbose=0, **options)
    return result, time.process_time() - start


def compare(device, levels, width, shape, rounds):
    image = np.random.default_rng(0).random((1, *shape, 1), "float32")
    plain, ratios = [], []
    for _ in range(rounds):
        reset_peak()
        expected, seconds = timed(keras.Model.predict, u_net(levels, width), image)
        peak = measure().peak
        model, report = u_net(levels, width), oomguard.Report()
        with device.leaving(peak / EXCESS):
            result, tiled = timed(oomguard.predict, model, image, report=report)
        plain.append(seconds)
        ratios.append(tiled / seconds)
    return (
        levels,
        "{}×{}".format(*shape),
        f"{peak / 2**20:.0f} MiB",
        f"{statistics.median(plain):.1f} s",
        "{}×{}".format(*report.plan.tile[1:3]),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{abs(result - expected).max():.0e}",
        report.failed_allocations,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    logging.getLogger("oomguard").setLevel(logging.CRITICAL)
    device = Device()
    columns = "Levels", "Image", "Plain peak", "Plain", "Tile", "Time", "Largest error", "Failures"
    table(str(device), *columns)
    for levels, width, *shape in CASES:
        row(*compare(device, levels, width, shape, rounds))


if __name__ == "__main__":
    main()
