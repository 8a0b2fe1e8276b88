"""What a backup for `oomguard run --restarts` costs, against an epoch of the same run.

python -m benchmarks.backups

It runs itself under that command, and writes the backups in the current folder.
"""

import subprocess
import sys
import time

import numpy as np

CASES = "convnet", "transformer", "wide_mlp"
EPOCHS, STEPS = 6, 20


def measure():
    from benchmarks.models import MODELS, keras
    from benchmarks.timing import build, dataset, row, table
    from oomguard._sizes import format_size

    class Clock(keras.callbacks.Callback):
        """The backup is the last callback, so it runs between one epoch's end and the next."""

        def __init__(self):
            super().__init__()
            self.begins, self.ends = [], []

        def on_epoch_begin(self, epoch, logs=None):
            self.begins.append(time.perf_counter())

        def on_epoch_end(self, epoch, logs=None):
            self.ends.append(time.perf_counter())

    table(f"Epochs of {STEPS} steps", "Model", "Weights", "Epoch", "Backup", "Share of the epoch")
    for name in CASES:
        case, clock = MODELS[name], Clock()
        model, data = build(case, xla=False), dataset(case, case.batch_sizes[0], STEPS)
        model.fit(data, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[clock])
        begins, ends = np.array(clock.begins), np.array(clock.ends)
        epoch, backup = np.median(ends - begins), np.median(begins[1:] - ends[:-1])
        weights = format_size(4 * model.count_params())
        row(name, weights, f"{epoch:.2f} s", f"{backup:.2f} s", f"{backup / epoch:.0%}")


if __name__ == "__main__":
    if sys.argv[1:] == ["measure"]:
        sys.path[0] = "."
        measure()
    else:
        run = [sys.executable, "-m", "oomguard", "run", "--restarts", "1"]
        sys.exit(subprocess.call([*run, __file__, "measure"]))
