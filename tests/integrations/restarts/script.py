"""A script that knows nothing of restarts, and meets with the accidents that it is told to.

    python script.py FOLDER

`FOLDER/accidents.json` lists them, one for each start of the script, as `[kind, fit, epoch, n]`.
"""

import functools
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

keras = tf.keras
MIB = 2**20
EPOCHS, BATCHES = (8, 4), 4
HOST_LIMIT_MIB, LEAK_MIB = 2000, 30


def train(folder, extra=lambda fit: []):
    """Trains a model, then a new head on it. Returns all that must not depend on a restart."""
    keras.utils.set_random_seed(0)
    x, y = np.random.normal(size=(2, 32 * BATCHES, 8)).astype("float32")
    layers, callbacks = keras.layers, keras.callbacks
    body = keras.Sequential([keras.Input((8,)), layers.Dense(8), layers.BatchNormalization()])
    model, histories, weights = body, [], []
    for fit, epochs in enumerate(EPOCHS, 1):
        if fit == 2:
            x += np.random.normal(size=x.shape)
            model = keras.Sequential([keras.Input((8,)), body, layers.Dense(8)])
        model.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=False)
        watched = {
            "monitor": "val_loss",
            "min_delta": 10,
        }  # Only the first epoch improves.
        listed = [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=2, **watched),
            callbacks.EarlyStopping(patience=6, restore_best_weights=True, **watched),
            callbacks.ModelCheckpoint(
                f"{folder}/best-{fit}-{{epoch}}.weights.h5",
                monitor="loss",
                mode="max",
                save_best_only=True,
                save_weights_only=True,
            ),
            callbacks.CSVLogger(f"{folder}/log.csv", append=fit == 2),
            *extra(fit),
        ]
        options = {"validation_split": 0.25, "shuffle": False, "verbose": 0}
        history = model.fit(x, y, 24, epochs, callbacks=listed, **options)
        histories.append({key: list(map(float, it)) for key, it in history.history.items()})
        weights += [float(number) for it in model.get_weights() for number in it.ravel()]
    report = getattr(history, "report", None)
    return {
        "weights": weights,
        "histories": histories,
        "updates": int(model.optimizer.iterations.numpy()),
        "best": sorted(path.name for path in Path(folder).glob("best-*")),
        "rows": Path(folder, "log.csv").read_text(),
        "caveats": report and report.caveats,
    }


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at_a_backups_file(n):
    seen = iter(range(100))
    sys.addaudithook(
        lambda event, args: (
            event == "open" and "draft/" in str(args[0]) and next(seen) == n and kill()
        )
    )


def leak_in_a_container(root):
    """Keeps more RAM, and shows it in files laid out like a cgroup's, which is nearly full."""
    from oomguard._devices.host import host_memory
    from oomguard._integrations.restarts import backup

    mock.patch.object(backup, "host_memory", functools.partial(host_memory, root)).start()
    KEPT.append(np.ones(LEAK_MIB * MIB, np.uint8))
    used = HOST_LIMIT_MIB + LEAK_MIB * (len(KEPT) - 2.5)
    if used > HOST_LIMIT_MIB:
        kill()
    files = {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": "1 1 0:1 / /group rw - cgroup2 cgroup2 rw",
        "group/memory.max": HOST_LIMIT_MIB * MIB,
        "group/memory.current": int(used * MIB),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


KEPT = []


class Accident(keras.callbacks.Callback):
    """Also notes each epoch that begins."""

    def __init__(self, folder, accident, fit):
        super().__init__()
        self.folder, self.fit = folder, fit
        self.kind, self.in_fit, self.in_epoch, self.n = accident

    def on_epoch_begin(self, epoch, logs=None):
        with open(f"{self.folder}/begun", "a") as file:
            file.write(f"{self.fit}.{epoch + 1} ")
        NOW[:] = self.fit, epoch + 1
        if self.kind == "backup" and [self.in_fit, self.in_epoch] == NOW:
            kill_at_a_backups_file(self.n)
        if self.kind == "host" and [self.in_fit, self.in_epoch] <= NOW:
            leak_in_a_container(Path(self.folder))
        if self.kind == "device" and [self.in_fit, self.in_epoch] == NOW:
            tf.raw_ops.Empty(shape=[self.n * MIB], dtype=tf.float32)

    def on_train_batch_end(self, batch, logs=None):
        if self.kind == "kill" and [self.in_fit, self.in_epoch, self.n] == [*NOW, batch]:
            kill()


NOW = []

if __name__ == "__main__":
    folder = sys.argv[1]
    plan = Path(folder, "accidents.json")
    first, *rest = json.loads(plan.read_text()) or [[None] * 4]
    plan.write_text(json.dumps(rest))
    print(json.dumps(train(folder, lambda fit: [Accident(folder, first, fit)])))
