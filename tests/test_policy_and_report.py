import json
import pickle

import pytest

import oomguard
from oomguard._messages import CAVEATS, EVENTS, caveat
from oomguard._planning.plan import Plan
from oomguard._report import Reporter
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


def test_a_policy_cannot_both_approximate_and_require_exactness():
    with pytest.raises(ValueError, match="require_exact"):
        oomguard.Policy(approximate=True, require_exact=True)


def test_a_report_prints_and_serialises():
    reporter = Reporter(phase="train", step=3)
    report = reporter.report
    reporter.plan(Plan(8))
    reporter.event("retry", failed=16, size=8)
    assert report.exact
    reporter.caveats(caveat("downscaled"), caveat("downscaled"))

    fields = json.loads(report.to_json())
    assert (fields["exact"], fields["caveats"]) == (False, ["the images are downscaled"])
    assert fields["micro_batch_size"] == 8
    assert fields["plan"]["micro_batch_size"] == report.micro_batch_size == 8
    assert [(event["action"], event["code"]) for event in fields["events"]] == [
        ("split", "retry"),
        ("caveat", "downscaled"),
    ]
    assert "train step 3: a batch of 16" in str(report)
    assert pickle.loads(pickle.dumps(report)).caveats[0].code == "downscaled"


def test_the_reference_lists_every_code():
    reference = (isolation.ROOT / "docs" / "reference.md").read_text()

    assert [code for code in (*EVENTS, *CAVEATS) if f"`{code}`" not in reference] == []


def test_a_long_run_keeps_a_bounded_plot_with_its_highest_point():
    report = oomguard.Report()
    for index in range(20_000):
        Reporter(report).reading(1, 99 if index == 777 else 2, 100)

    assert len(report._timeline) < 2048
    assert max(reading.peak for reading in report._timeline) == 99


def test_a_layer_name_is_not_drawn_as_a_formula(tmp_path):
    report = oomguard.Report()
    Reporter(report).caveats(caveat("batch-norm", name=r"$\nonsense{$"))

    assert r"$\nonsense{$" in report.plot(tmp_path / "plot.png").get_supxlabel()


def test_importing_is_free_of_tensorflow_and_decisions_show_without_set_up():
    script = """
import sys, oomguard
from oomguard._report import Reporter
Reporter().event("grow", size=8, how="running it whole")
print("tensorflow" in sys.modules)
"""
    child = isolation.python("-c", script)

    assert (child.stdout, child.stderr[:29]) == ("False\n", "oomguard: setup: a batch of 8")


def test_every_exported_name_exists():
    assert all(getattr(oomguard, name).__name__ == name for name in oomguard.__all__)
