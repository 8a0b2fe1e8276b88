"""Python imports this file at start-up in every process that a test starts.

It waits for the process to import TensorFlow, so that what a test does before that comes first.
"""

import gc
import os
import sys
from contextlib import contextmanager
from functools import partial
from importlib.machinery import PathFinder

import plugin_options

# TensorFlow and Keras import these if they can. A plain install has none of them.
OPTIONAL = ("matplotlib", "pandas", "scipy", "sklearn")


@contextmanager
def quickly(_module):
    """Halves the time of the import, which is most of what a short test takes."""
    hidden = [name for name in OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        if was_collecting:
            gc.freeze()
            gc.enable()


@contextmanager
def followed_by(patch, module):
    yield
    patch(module)


AROUND_IMPORT = dict.fromkeys(("tensorflow", "keras", "tf_keras"), quickly)
if "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" in os.environ:
    for name, patch in plugin_options.PATCHES.items():
        AROUND_IMPORT[name] = partial(followed_by, patch)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in AROUND_IMPORT else None
        if spec:
            execute = spec.loader.exec_module

            def execute_within(module):
                with AROUND_IMPORT[name](module):
                    execute(module)

            spec.loader.exec_module = execute_within
        return spec


sys.meta_path.insert(0, Finder)
