import tempfile

import pytest


@pytest.fixture(autouse=True)
def _model_dirs_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
