"""Runs each page's Python blocks, in order, in one process."""

import re
from importlib.util import find_spec

import pytest

from tests.support import isolation

PAGES = [isolation.ROOT / "README.md", *sorted(isolation.ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- (.*) -->\n)?```python\n((?:.*\n)*?)```")


def script_of(page):
    runs = {"": True, "not run": False, "needs tf.estimator": find_spec("tensorflow_estimator")}
    return "\n".join(code for note, code in BLOCK.findall(page.read_text()) if runs[note])


def case(page):
    marks = () if "needs tf.estimator" in page.read_text() else pytest.mark.any_version
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(page) for page in PAGES if script_of(page)])
def test_snippets_run(page, tmp_path):
    (tmp_path / "page.py").write_text(script_of(page))  # AutoGraph reads functions' source.
    child = isolation.python("page.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})

    assert child.returncode == 0, child.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []
