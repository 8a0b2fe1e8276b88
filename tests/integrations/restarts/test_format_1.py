"""Backups of format 1. Version 0.1.0 wrote those in `format_1/`, by `die(JOBS[name], folder)`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.integrations.restarts.jobs import X, Y, a_process, job, lora, model
from tests.support.jobs import KERAS3, all_state, codes, keras, layers, only_keras3


def normalized():
    return model(layers.BatchNormalization(), *([layers.Dropout(0.5)] if KERAS3 else []))


def slowing():
    return [keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=10)]


JOBS = {"normalized": job(normalized, callbacks=slowing), "lora": job(lora)}


def run_from(name, case, folder):
    backup = Path(__file__).with_name("format_1") / f"keras{3 if KERAS3 else 2}-{name}"
    shutil.copytree(backup, folder / "fit-1/epoch-1")
    with a_process(folder):
        return case.guarded()


def test_it_resumes_whole_and_goes_on_in_the_present_format(tmp_path):
    case = JOBS["normalized"]
    run, reference = run_from("normalized", case, tmp_path), case.plain()
    assert "fit-resumed" in codes(run.report.events) and run.report.exact
    np.testing.assert_allclose(all_state(run.model), all_state(reference.model), 1e-4, 1e-6)
    np.testing.assert_allclose(run.history["loss"], reference.history["loss"], rtol=1e-5)
    with a_process(tmp_path):
        assert "fit-finished" in codes(case.guarded().report.events)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param("lora", JOBS["lora"], marks=only_keras3),
        ("normalized", job(normalized, callbacks=slowing, x=-X, y=Y, batch_size=8)),
    ],
    ids=["LoRA", "other data"],
)
def test_one_that_would_give_another_run_is_set_aside(name, case, tmp_path):
    run = run_from(name, case, tmp_path)
    assert "another-model" in codes(run.report.events)
    assert (tmp_path / "set-aside-1/fit-1/epoch-1/state.json").exists()
    np.testing.assert_allclose(run.weights, case.plain().weights, atol=1e-6)
