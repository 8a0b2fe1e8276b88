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
