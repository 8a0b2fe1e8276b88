import gc
import os
import sys
from importlib.util import find_spec

import pytest
from hypothesis import settings

from tests.support import isolation, memory

pytest.register_assert_rewrite("tests.support.jobs", "tests.support.networks")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")

# TensorFlow reads these once, so they are set before any test module imports it.
os.environ.update(memory.CAPPED_CPU)
os.environ.update(isolation.QUIET)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail tests/gpu instead of skipping it"
    )
    parser.addoption("--sweep", action="store_true", help="run only the tests marked `sweep`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Collecting garbage would take a third of the time of importing TensorFlow.
    try:
        return (yield)
    finally:
        gc.freeze()  # Each later collection would otherwise walk all of its modules.
        gc.enable()


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--sweep")
    markers = ["sweep", "any_version"] if find_spec("tensorflow_estimator") else ["sweep"]
    items[:] = [item for item in items if any(map(item.get_closest_marker, markers)) == wanted]


@pytest.fixture(scope="session")
def pool():
    """The test process's capped allocator. See `tests.support.memory.Pool`."""
    return memory.Pool()


@pytest.fixture(autouse=True)
def _pool_before_any_tensor(request):
    if "tensorflow" in sys.modules:
        request.getfixturevalue("pool")
