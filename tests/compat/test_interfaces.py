"""A TensorFlow whose private interfaces differ trains unguarded, and says so."""

import ast
import sys
from pathlib import Path
from types import ModuleType

import pytest

from oomguard._compat import interfaces
from tests.support.isolation import python

pytestmark = pytest.mark.smoke

# The module is hidden from oomguard once TensorFlow and Keras have imported it for themselves.
SCRIPT = """
import sys
import numpy as np
import tensorflow as tf
from oomguard._compat.keras.version import keras

del sys.modules["tensorflow.python.util"]._pywrap_util_port
sys.modules["tensorflow.python.util._pywrap_util_port"] = None
import oomguard

assert oomguard.configure().notes
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.ones((8, 2), "float32")
history = oomguard.fit(model, x, x[:, :1], epochs=2, verbose=0, policy=oomguard.Policy())
guard = oomguard.OOMGuard()
model.fit(x, x[:, :1], verbose=0, callbacks=[guard])
forward = oomguard.step()(lambda batch: model(batch))

np.testing.assert_allclose(oomguard.predict(model, x, verbose=0), forward(x), rtol=1e-5)
assert history.history["loss"][1] < history.history["loss"][0]
print(*(report.exact for report in (history.report, guard.report, forward.report)))
"""


def test_this_version_is_supported():
    pytest.importorskip("tests.support.jobs")  # It imports Keras.

    assert interfaces.why_unsupported() is None


@pytest.mark.parametrize("name", ["Graph._gone", "gone", "Gone._functions"])
def test_a_missing_name_is_found(name):
    import tensorflow as tf

    table = {"python.framework.ops": f"Graph._functions {name}"}

    assert f"`tensorflow.python.framework.ops.{name}`" in interfaces._difference(tf, table)


def test_a_keras_that_is_still_being_imported_is_not_asked(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf_keras", ModuleType("tf_keras"))

    assert interfaces.why_unsupported() is None


def test_every_private_use_of_tensorflow_is_checked():
    checked = {word for entry in interfaces.TENSORFLOW.items() for word in " ".join(entry).split()}
    checked = {part for word in checked for part in word.split(".")}
    used = set()
    for file in (Path(interfaces.__file__).parent / "tensorflow").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tensorflow."):
                used.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                used.add(node.attr)
    of_estimators = {"_call_model_fn", "_get_features_and_labels_from_input_fn", "_session_config"}

    assert used - checked == of_estimators


@pytest.mark.slow
def test_an_unsupported_version_trains_unguarded_and_says_so_once(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    child = python(tmp_path / "script.py")

    assert child.stdout.split() == ["False"] * 3, child.stderr[-3000:]
    assert child.stderr.count("running unguarded") == 1
