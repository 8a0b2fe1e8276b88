import doctest
from importlib import import_module
from pathlib import Path

import pytest

import oomguard

PACKAGE = Path(oomguard.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples_hold(name):
    failed, attempted = doctest.testmod(import_module(f"oomguard.{name}"))

    assert attempted and not failed
