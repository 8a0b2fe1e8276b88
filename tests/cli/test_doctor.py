import json
from importlib import metadata

import pytest

from oomguard._cli.main import main
from oomguard._doctor import checks
from oomguard._doctor.result import Check
from tests.support.isolation import python


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.any_version
def test_every_check_passes_with_no_gpu():
    child = python("-m", "oomguard", "doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    found = json.loads(child.stdout)["checks"]

    assert [check["name"] for check in found] == ["builds", *checks.NAMES]
    assert [check for check in found if check["status"] != "ok"] == [
        {"name": "nvml", "status": "skipped", "detail": "no GPU"}
    ]
    assert child.returncode == 0


def fragile(name):
    import os

    if name == "rollback":
        os._exit(1)
    return Check(name, "ok", "a | b\n\x1b[31m")


def test_a_crash_is_one_row_and_the_rest_still_run(monkeypatch, capsys):
    monkeypatch.setattr(checks, "run_check", fragile)

    assert main(["doctor"]) == 1
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[4:]]
    assert {name.strip() for name, status, _ in rows if status.strip() == "failed"} == {"rollback"}
    assert len(rows) == 1 + len(checks.NAMES) and "\x1b" not in str(rows[-1][2])


def test_two_builds_of_tensorflow_are_named(tmp_path, monkeypatch):
    info = tmp_path / "tf_nightly-9.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: tf_nightly\nVersion: 9.0\n")
    (info / "RECORD").write_text("tensorflow/__init__.py,,\n")
    (tmp_path / "tensorflow").mkdir()
    (tmp_path / "tensorflow" / "__init__.py").touch()
    installed = list(metadata.distributions())
    assert checks.check_builds().status == "ok"

    monkeypatch.setattr(
        metadata, "distributions", lambda: [*installed, metadata.Distribution.at(info)]
    )
    check = checks.check_builds()

    assert check.status == "failed" and "tf_nightly 9.0" in check.detail
