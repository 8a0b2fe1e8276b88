"""A script that really dies, several times, and ends as if it had not."""

import csv
import json
import os
import random

import numpy as np
import pytest

from tests.integrations.restarts import script
from tests.support.isolation import python
from tests.support.jobs import GUARD_KEYS, KERAS3, distance, only_keras3

pytestmark = pytest.mark.slow

CAP_MIB = 64
SEEDS = range(int(os.environ.get("OOMGUARD_TESTS_SEEDS", "1")))


def run(folder, accidents, *options):
    folder.mkdir()
    (folder / "accidents.json").write_text(json.dumps(accidents))
    command = [
        "-m",
        "oomguard",
        "run",
        "--memory-limit",
        f"{CAP_MIB}MiB",
        *options,
        script.__file__,
        folder,
    ]
    done = python(*command, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (folder / "begun").exists(), done.stderr[-4000:]
    return done, (folder / "begun").read_text().split()


def table(rows):
    return [
        {key: float(value) for key, value in row.items() if key not in GUARD_KEYS}
        for row in csv.DictReader(rows.splitlines())
    ]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    initial = []

    def note_initial_weights(fit):
        def note(_):
            initial.extend(np.concatenate([it.ravel() for it in noter.model.get_weights()]))

        noter = script.keras.callbacks.LambdaCallback(on_train_begin=note)
        return [noter]

    return script.train(tmp_path_factory.mktemp("plain"), note_initial_weights), np.array(initial)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_that_is_killed_at_any_moment_is_the_run_asked_for(seed, reference, tmp_path):
    draw = random.Random(seed)
    first, second = draw.sample(range(2, 8), 2)
    accidents = [["backup", 1, first, draw.randrange(4)]]
    if KERAS3:  # Each start takes seconds, and these do not depend on the version of Keras.
        accidents += [["kill", 1, second, draw.randrange(script.BATCHES)], ["host", 2, 1, None]]
        accidents.append(["device", 2, 4, CAP_MIB])
    accidents.sort(key=lambda accident: accident[1:3])

    done, begun = run(tmp_path / "run", accidents, "--restarts", len(accidents))

    assert done.returncode == 0, done.stderr[-4000:]
    result, (expected, initial) = json.loads(done.stdout), reference
    assert distance(np.array(result["weights"]), expected["weights"], initial) < 1e-3
    for history, plain in zip(result["histories"], expected["histories"], strict=True):
        assert history.keys() - GUARD_KEYS == plain.keys()
        for key, values in plain.items():
            np.testing.assert_allclose(history[key], values, rtol=1e-4, err_msg=key)
    assert table(result["rows"]) == [pytest.approx(row, 1e-4) for row in table(expected["rows"])]
    assert (result["updates"], result["best"]) == (expected["updates"], expected["best"])
    assert result["caveats"] == []
    # Early stopping ends the first fit. The leak costs no epoch, as it was seen coming.
    once = [f"{fit}.{n + 1}" for fit, epochs in ((1, 7), (2, 4)) for n in range(epochs)]
    lost = [f"{fit}.{epoch}" for kind, fit, epoch, _ in accidents if kind != "host"]
    assert begun == sorted(once + lost)
    assert done.stderr.count("stopped itself") == done.stderr.count("a tighter plan") == KERAS3
    assert not (tmp_path / "run" / ".oomguard-backups").exists()


@only_keras3
def test_without_restarts_the_failed_allocation_ends_the_run(tmp_path):
    done, _ = run(tmp_path / "run", [["device", 1, 1, CAP_MIB]])
    assert done.returncode == 1 and "ResourceExhaustedError" in done.stderr


UNSEEDED = """
import os, random, signal, sys
import numpy as np, tensorflow as tf
from tensorflow import keras

rng = np.random.default_rng()
x = np.random.normal(size=(32, 4)).astype("float32")[rng.permutation(32)] * random.random()
x += [len(word) for word in {"a", "bb", "ccc", "dddd"}]
rows = tf.data.Dataset.from_tensor_slices(x).shuffle(32, reshuffle_each_iteration=False).take(16)
x = np.stack(list(rows)) + tf.random.normal([4]).numpy()
offset = rng.normal(size=4).astype("float32")
layers = [keras.Input((4,)), keras.layers.Lambda(lambda it: it + offset)]
layers += [keras.layers.Dense(4, kernel_initializer=tf.random_normal_initializer())]
print(x.sum(), offset.sum())


def die_once(epoch, logs):
    if epoch == 1 and len(layers) == 4 and (marks := os.listdir("marks")):
        os.remove(f"marks/{max(marks)}")
        os.kill(os.getpid(), signal.SIGKILL) if max(marks) == "kill" else sys.exit(1)


for _ in range(2):
    model = keras.Sequential(layers)
    model.compile("adam", "mse", jit_compile=False)
    data = tf.data.Dataset.from_tensor_slices((x, x + np.random.normal())).shuffle(4).batch(8)
    dying = keras.callbacks.LambdaCallback(on_epoch_begin=die_once)
    model.fit(data, epochs=2, verbose=0, callbacks=[dying])
    layers = [*layers, keras.layers.Dense(4)]
"""


@pytest.mark.any_version
def test_a_script_with_no_seed_is_the_same_job_after_a_restart_and_in_a_new_run(tmp_path):
    (tmp_path / "a.py").write_text(UNSEEDED)
    (tmp_path / "marks").mkdir()
    for name in ("kill", "exit"):
        (tmp_path / "marks" / name).touch()
    command = ["-m", "oomguard", "run", "--restarts", "1", "a.py"]
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}

    runs = [python(*command, cwd=tmp_path, env=variables) for _ in range(2)]

    assert [done.returncode for done in runs] == [1, 0], runs[-1].stderr[-4000:]
    for done in runs:
        assert "fit 1 had finished" in done.stderr and "fit 2 goes on after epoch 1" in done.stderr
    starts = "".join(done.stdout for done in runs).splitlines()
    assert starts == [starts[0]] * 3
    assert not any(tmp_path.glob(".oomguard-backups/*"))
