"""Markers for test suites that run on GPUs.

pytest loads this module in every project that has oomguard installed, so it imports nothing slow
and changes nothing until a test is marked.
"""

import os
import sys
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from oomguard._sizes import Size, format_size, parse_size

_REQUIRES, _BUDGET = "requires_gpu_memory", "memory_budget"
_STRICT = "--oomguard-require-gpu"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("oomguard").addoption(
        _STRICT,
        action="store_true",
        help="fail marked tests that lack their GPU memory or cannot be measured",
    )


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        f"{_REQUIRES}(size, gpus=1, wait=0): skip unless that many GPUs have `size` free, "
        "after waiting up to `wait` seconds",
        f"{_BUDGET}(size): fail if TensorFlow's peak on a device rises by more than `size`",
    ):
        config.addinivalue_line("markers", line)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Turns memory growth on for all tests: the first to start TensorFlow fixes it for the rest."""
    marks = (item.get_closest_marker(n) for item in session.items for n in (_REQUIRES, _BUDGET))
    if any(marks) and "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ:
        environment = pytest.MonkeyPatch()
        environment.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        session.config.add_cleanup(environment.undo)


def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = item.get_closest_marker(_REQUIRES)
    if marker and (reason := _wait_for_gpus(*marker.args, **marker.kwargs)):
        if item.config.getoption(_STRICT):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


# The older form of wrapper, because this module must load under whatever pytest a project has.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    marker = item.get_closest_marker(_BUDGET)
    in_use_at_start = _start_measuring() if marker else {}
    outcome = yield
    if marker and outcome.excinfo is None:
        try:
            _check_budget(item, in_use_at_start, *marker.args, **marker.kwargs)
        except (Exception, pytest.fail.Exception) as error:
            outcome.force_exception(error)


def _wait_for_gpus(size: Size, *, gpus: int = 1, wait: float = 0) -> str | None:
    """Returns None once enough GPUs have `size` free, or else the reason to skip the test."""
    from oomguard._devices import choice, taking, waiting
    from oomguard._devices.visibility import VARIABLE, visible_gpus

    request = choice.Request(gpus=gpus, min_free=size, wait=wait)
    visible = visible_gpus(waiting.read_counting_own_as_free())
    need = f"Needs {gpus} GPU{'s' * (gpus != 1)} with {size} free"
    if len(visible) < gpus:
        return f"{need}; {len(visible)} found."
    # Once CUDA has numbered the GPUs, the test will run on the first ones, free or not.
    can_reorder = taking.order_is_open()
    among = choice.Candidates(visible if can_reorder else visible[:gpus], gpus)
    chosen, among = waiting.wait_for_memory(request, among, waiting.read_counting_own_as_free)
    if chosen is None:
        return f"{need}. {'. '.join(map(choice.describe_usage, among.gpus))}."
    if can_reorder and len(visible) > 1:
        os.environ[VARIABLE] = ",".join(dict.fromkeys(str(gpu.uuid) for gpu in chosen + visible))
    return None


def _tensorflow_has_started() -> bool:
    if "tensorflow" not in sys.modules:
        return False
    from oomguard._compat.tensorflow import context

    return context.allocators_exist()


def _start_measuring() -> dict[str, int]:
    if not _tensorflow_has_started():
        return {}
    from oomguard._devices import memory

    return memory.mark()


def _check_budget(item: pytest.Item, in_use_at_start: dict[str, int], size: Size) -> None:
    budget = parse_size(size, name=_BUDGET)
    peaks = {}
    if _tensorflow_has_started():
        from oomguard._devices import memory

        peaks = memory.highest_since_mark()
    if not peaks:
        unchecked = f"{_BUDGET} is not checked: TensorFlow ran on no GPU and no capped CPU."
        if item.config.getoption(_STRICT):
            pytest.fail(unchecked, pytrace=False)
        warnings.warn(pytest.PytestWarning(unchecked), stacklevel=1)
    for device, peak in peaks.items():
        if (rise := peak - in_use_at_start.get(device, 0)) > budget:
            pytest.fail(
                f"Peak memory on {device} rose by {format_size(rise)}, "
                f"over the budget of {format_size(budget)}.",
                pytrace=False,
            )
