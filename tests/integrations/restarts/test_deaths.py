"""A script that really dies, several times, and ends as if it had not."""

import csv
import json
import os
import random

import numpy as np
import pytest

from tests.integrations.restarts import script
from tests.support.isolation import python
from tests.support.jobs import GUARD_KEYS, distance

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("OOMGUARD_TESTS_SEEDS", "1")))


def run(folder, accidents, *options):
    folder.mkdir()
    (folder / "accidents.json").write_text(json.dumps(accidents))
    command = ["-m", "oomguard", "run", *options, script.__file__, folder]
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
    accidents = sorted(
        [
            ["kill", 1, first, draw.randrange(script.BATCHES)],
            ["backup", 1, second, draw.randrange(4)],
        ],
        key=lambda accident: accident[2],
    )
    accidents.append(["host", 2, 1, None])

    done, begun = run(tmp_path / "run", accidents, "--restarts", "3")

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
    # Early stopping ends the first fit. Only a kill costs an epoch: the leak was seen coming.
    once = [f"{fit}.{n + 1}" for fit, epochs in ((1, 7), (2, 4)) for n in range(epochs)]
    assert begun == sorted([*once, f"1.{first}", f"1.{second}"])
    assert done.stderr.count("The script stopped itself") == 1
    assert not (tmp_path / "run" / ".oomguard-backups").exists()


@pytest.mark.skipif(not hasattr(script.keras, "ops"), reason="the same for every Keras")
def test_a_failed_allocation_that_ends_the_script_is_survived(reference, tmp_path):
    accidents, cap = [["device", 2, 3, 64]], ("--memory-limit", "64MiB")
    control, _ = run(tmp_path / "control", accidents, *cap)
    assert control.returncode == 1 and "OutOfMemoryError" in control.stderr

    done, begun = run(tmp_path / "run", accidents, *cap, "--restarts", "1")

    assert done.returncode == 0, done.stderr[-4000:]
    assert "died in epoch 3 of fit 2. Restart 1 of 1, with a tighter plan" in done.stderr
    expected, initial = reference
    weights = np.array(json.loads(done.stdout)["weights"])
    assert distance(weights, expected["weights"], initial) < 1e-3
    assert begun[-4:] == ["2.2", "2.3", "2.3", "2.4"]
