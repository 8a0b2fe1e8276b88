import json

import pytest

import oomguard
from oomguard._report import record, record_caveat, record_reading
from tests.support import isolation


@pytest.mark.parametrize(
    "wrong",
    [
        {"headroom": 10},
        {"min_batch_size": 0},
        {"min_batch_size": 2.5},
        {"min_scale": 0},
        {"min_scale": "50%"},
        {"accumulate": "no"},
    ],
)
def test_a_bad_policy_names_the_field_and_the_value(wrong):
    [(name, value)] = wrong.items()
    with pytest.raises(ValueError, match=f"`{name}` should be .* Received: {value!r}"):
        oomguard.Policy(**wrong)


def test_a_report_prints_and_serialises():
    report = oomguard.Report(piece_size=8)
    record(report, "split", "halved", phase="train", step=3)
    assert report.exact
    for _ in range(2):
        record_caveat(report, "BatchNorm")

    fields = json.loads(report.to_json())
    assert (fields["exact"], fields["caveats"], fields["piece_size"]) == (False, ["BatchNorm"], 8)
    assert [event["action"] for event in fields["events"]] == ["split", "caveat"]
    assert "train step 3: halved" in str(report)


def test_a_long_run_keeps_a_bounded_plot_with_its_highest_point():
    report = oomguard.Report()
    for index in range(20_000):
        record_reading(report, 1, 99 if index == 777 else 2, 100)

    assert len(report._timeline) < 2048
    assert max(reading.peak for reading in report._timeline) == 99


def test_a_layer_name_is_not_drawn_as_a_formula(tmp_path):
    report = oomguard.Report()
    record(report, "plan", r"layer $\nonsense{$")

    assert r"$\nonsense{$" in report.plot(tmp_path / "plot.png").get_supxlabel()


def test_importing_is_free_of_tensorflow_and_decisions_show_without_set_up():
    script = """
import sys, oomguard
from oomguard._report import record
record(oomguard.Report(), "plan", "a decision", level=20)
print("tensorflow" in sys.modules)
"""
    child = isolation.python("-c", script)

    assert (child.stdout, child.stderr) == ("False\n", "oomguard: setup: a decision\n")


def test_every_exported_name_exists():
    assert all(getattr(oomguard, name).__name__ == name for name in oomguard.__all__)
