"""The README's install command for those who already have another build of TensorFlow."""

import re
from importlib import metadata

from tests.support.isolation import ROOT


def test_it_installs_every_dependency_but_tensorflow():
    readme = (ROOT / "README.md").read_text()
    command = re.search(r"pip install --no-deps \. && pip install (.*)", readme)
    required = {it for it in metadata.requires("oomguard") if "extra ==" not in it}

    assert set(command[1].replace('"', "").split()) == required - {"tensorflow>=2.15"}
