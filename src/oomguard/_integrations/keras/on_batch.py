"""`oomguard.train_on_batch`, `test_on_batch` and `predict_on_batch`."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oomguard._compat.keras.data import single_batches_on_host
from oomguard._compat.keras.models import make_function_again
from oomguard._compat.keras.sizing import is_model
from oomguard._compat.keras.version import keras_of
from oomguard._execution.offload.slots import Moves
from oomguard._images.scaling import TRAINED_SCALES
from oomguard._integrations.backends import is_another_backend
from oomguard._integrations.keras.builder import placed
from oomguard._integrations.keras.callback import OOMGuard
from oomguard._integrations.keras.steps import PHASES, GuardedFunction, why_unguardable
from oomguard._integrations.settings import Settings
from oomguard._patching import patched
from oomguard._policy import Policy, policy_or_default
from oomguard._report import Report, Reporter, report_or_new
from oomguard._types import Function, Model

_TOLD_UNGUARDED: weakref.WeakKeyDictionary[Model, set[str]] = weakref.WeakKeyDictionary()


def train_on_batch(
    model: Model,
    *args: Any,
    policy: Policy | None = None,
    report: Report | None = None,
    **kwargs: Any,
) -> Any:
    """Makes the update that `model.train_on_batch(*args, **kwargs)` would, and returns its logs.

    Plans and traces are kept from one call to the next, until the model is compiled again.

    Args:
        policy: What may be done when memory is short. By default, only what keeps the result.
        report: A `Report` to write to. Pass the same one to every call.
    """
    with _guarding(model, "train", policy, report):
        return model.train_on_batch(*args, **kwargs)


def test_on_batch(
    model: Model,
    *args: Any,
    policy: Policy | None = None,
    report: Report | None = None,
    **kwargs: Any,
) -> Any:
    """Returns what `model.test_on_batch(*args, **kwargs)` would with plenty of memory."""
    with _guarding(model, "test", policy, report):
        return model.test_on_batch(*args, **kwargs)


# Otherwise pytest would collect it from any test module that imports it by name.
test_on_batch.__test__ = False  # type: ignore[attr-defined]


def predict_on_batch(
    model: Model,
    *args: Any,
    policy: Policy | None = None,
    report: Report | None = None,
    **kwargs: Any,
) -> Any:
    """Returns what `model.predict_on_batch(*args, **kwargs)` would with plenty of memory."""
    with _guarding(model, "predict", policy, report):
        return model.predict_on_batch(*args, **kwargs)


def call_on_batch(
    settings: Settings, mode: str, original: Function, model: Model, /, *args: Any, **kwargs: Any
) -> Any:
    """Guards a script's own call of `model.{mode}_on_batch`."""
    with _guarding(model, mode, *settings):
        return original(model, *args, **kwargs)


@contextmanager
def _guarding(
    model: Model, mode: str, policy: Policy | None, report: Report | None
) -> Iterator[None]:
    """Guards `model.{mode}_on_batch` within the block. An outer block's settings prevail."""
    if not is_model(model):
        raise TypeError(f"`model` should be a Keras model. Received: {model!r}")
    name = f"{mode}_function"
    if is_another_backend(keras_of(model), report):
        yield
        return
    if reason := why_unguardable(model, mode):
        if mode not in (told := _TOLD_UNGUARDED.setdefault(model, set())):
            told.add(mode)
            Reporter(report_or_new(report), PHASES[mode]).event("unguarded", reason=reason)
        yield
        return
    getattr(model, f"make_{name}")()
    # Kept with Keras' own function, so that it goes when the model is compiled again.
    function = getattr(model, name)
    calls = function if isinstance(function, _Calls) else vars(function).get("_oomguard_calls")
    calls = calls or vars(function).setdefault("_oomguard_calls", _Calls(model, mode))
    with calls.lock:
        if getattr(model, name) is calls:
            yield
            return
        calls.prepare(policy_or_default(policy), report)
        moves, on_host = Moves.count, single_batches_on_host(keras_of(model))
        try:
            with patched(model, name, calls), placed(model), on_host:
                yield
        finally:
            if Moves.count != moves:
                # The function that `patched` has put back refers to variables where they were.
                make_function_again(model, mode)
                vars(getattr(model, name))["_oomguard_calls"] = calls


class _Calls:
    """Stands in for `model.{mode}_function` in a series of calls, which make up one run.

    Attributes:
        lock: Makes threads that share the model take turns.
    """

    def __init__(self, model: Model, mode: str) -> None:
        self._model, self._mode = model, mode
        self._settings: object = None
        self._function: GuardedFunction | None = None
        self.lock = threading.RLock()

    def prepare(self, policy: Policy, report: Report | None) -> None:
        """Begins a new run if the settings have changed."""
        settings = policy, id(report), TRAINED_SCALES.get(self._model)
        if settings != self._settings:
            self._guard = guard = OOMGuard(policy)
            guard._continued = report_or_new(report)
            guard.set_model(self._model)
            guard._begin(self._mode)
            self._function, self._settings = guard._guard(self._mode), settings

    def __call__(self, source: Any) -> Any:
        assert self._function
        return self._guard._call(self._function, source)
