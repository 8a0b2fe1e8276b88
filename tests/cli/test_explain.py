import gzip
import json
import random

import pytest

from oomguard._cli.explain import LARGEST_LOG
from oomguard._cli.main import main
from tests.diagnosis.logs import BY_CAUSE, MIB
from tests.support.isolation import python

LOG = BY_CAUSE["gpu-busy"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_json_has_the_result_fields_in_any_encoding(encoding, tmp_path, capsys):
    path = tmp_path / "train.log"
    path.write_text(f"Démarrage\n{LOG}", encoding=encoding, newline="\r\n")
    assert main(["explain", str(path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result.pop("evidence") and result.pop("remedies")
    assert result == {
        "is_oom": True,
        "cause": "gpu-busy",
        "other_causes": [],
        "requested_bytes": 512 * MIB,
        "tensor_shape": [128, 64, 128, 128],
    }


def test_standard_input_is_explained_without_tensorflow():
    done = python("-X", "importtime", "-m", "oomguard", "explain", "-", input=LOG)
    assert done.returncode == 0
    assert done.stdout.startswith("Out of memory: other processes are using the GPU (gpu-busy).")
    assert "tensorflow" not in done.stderr


def too_large(path):
    with path.open("wb") as file:
        file.truncate(LARGEST_LOG + 1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.write_text("\r\n"), "is empty"),
        (lambda path: path.write_bytes(random.Random(0).randbytes(5000)), "is not text"),
        (lambda path: path.write_bytes(gzip.compress(LOG.encode())), "unpack"),
        (too_large, "limit of 512 MiB"),
    ],
)
def test_bad_input_gets_one_line(make, words, tmp_path, capsys):
    path = tmp_path / "train.log"
    make(path)
    assert main(["explain", str(path)]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert words in err and "train.log" in err and err.count("\n") == 1
