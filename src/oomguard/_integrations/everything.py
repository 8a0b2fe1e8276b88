"""Guarding a script that knows nothing of oomguard, for the rest of the process.

Nothing is imported or configured until the script gets there itself, so the environment variables
and options that it sets first mean what they always did.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType, ModuleType
from typing import Any

from oomguard._compat.interfaces import why_tensorflow_differs, why_unsupported
from oomguard._integrations.building import build_on_host_when_full
from oomguard._integrations.on_import import on_import
from oomguard._integrations.restarts import generators
from oomguard._integrations.restarts.notes import Notebook, Orders
from oomguard._patching import patched
from oomguard._policy import Policy
from oomguard._report import Reporter
from oomguard._types import Estimator, Function, Model


def guard_everything(
    configure_devices: Callable[[], object], policy: Policy, orders: Orders | None = None
) -> None:
    """Guards every Keras `fit`, `evaluate`, `predict` and `*_on_batch`, and Estimator `train`.

    With `orders`, each `fit` is also backed up and resumed, and random draws repeat at each start.
    """

    def watch_devices(_tensorflow: ModuleType) -> None:
        if why_tensorflow_differs():
            configure_devices()  # Now, since there is no telling when the script first uses them.
            return
        from oomguard._compat.tensorflow.first_use import before_devices_are_used

        before_devices_are_used(configure_devices)
        if orders:
            generators.seed_tensorflow(orders.seed)

    def guard_keras(keras: ModuleType) -> None:
        if keras.backend.backend() != "tensorflow":
            return
        if reason := why_unsupported():
            Reporter().event("unguarded", reason=reason)
            return
        if orders:
            keras.Model.fit = _with_backups(keras.Model.fit, orders)
        for name in ("fit", "evaluate", "predict"):
            setattr(keras.Model, name, _guarded_keras_method(keras.Model, name, policy))
        for mode in ("train", "test", "predict"):
            original = getattr(keras.Model, f"{mode}_on_batch")
            setattr(keras.Model, f"{mode}_on_batch", _guarded_on_batch(original, mode, policy))

    def guard_estimator(module: ModuleType) -> None:
        module.Estimator.train = _guarded_train(module.Estimator.train, policy, orders)

    if orders:
        generators.seed_python_and_numpy(orders.seed)
    on_import("tensorflow", watch_devices)
    build_on_host_when_full()
    on_import("keras", guard_keras)
    on_import("tf_keras", guard_keras)
    on_import("tensorflow_estimator.python.estimator.estimator", guard_estimator)


def _guarded_keras_method(model_class: type, name: str, policy: Policy) -> Function:
    original = getattr(model_class, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def guarded(model: Model, *args: Any, **kwargs: Any) -> Any:
        from oomguard._integrations.keras import methods
        from oomguard._integrations.keras.callback import has_guard

        if has_guard(signature.bind_partial(model, *args, **kwargs).arguments.get("callbacks")):
            return original(model, *args, **kwargs)
        overridden = getattr(getattr(model, name), "__func__", None) is not guarded
        with _past_overrides(model, name, original) if overridden else nullcontext():
            return getattr(methods, name)(model, *args, policy=policy, **kwargs)

    return guarded


def _with_backups(original: Function, orders: Orders) -> Function:
    """Goes inside the guard, so that it sees the script's own `oomguard.fit` too."""

    @functools.wraps(original)
    def fit(model: Model, *args: Any, **kwargs: Any) -> Any:
        from oomguard._integrations.keras.methods import by_name
        from oomguard._integrations.restarts.resume import resumable_fit

        return resumable_fit(orders, original, model, by_name(original, args, kwargs))

    return fit


def _guarded_train(original: Function, policy: Policy, orders: Orders | None) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def guarded(estimator: Estimator, *args: Any, **kwargs: Any) -> Any:
        from oomguard._integrations.tf1.attempt import Attempt
        from oomguard._integrations.tf1.train import train

        arguments = signature.bind_partial(estimator, *args, **kwargs).arguments
        if orders and arguments.get("max_steps") is None:
            obstacle = "an Estimator with no `max_steps` would repeat all of its steps"
            Notebook(orders.notebook).note(obstacle=obstacle)
        # The script has called `oomguard.train` itself.
        if any(isinstance(hook, Attempt) for hook in kwargs.get("hooks") or ()):
            return original(estimator, *args, **kwargs)
        with _past_overrides(estimator, "train", original):
            train(estimator, *args, policy=policy, **kwargs)
        return estimator

    return guarded


def _guarded_on_batch(original: Function, mode: str, policy: Policy) -> Function:
    @functools.wraps(original)
    def guarded(model: Model, *args: Any, **kwargs: Any) -> Any:
        from oomguard._integrations.keras.on_batch import guarding

        with guarding(model, mode, policy):
            return original(model, *args, **kwargs)

    return guarded


def _past_overrides(
    instance: object, name: str, original: Function
) -> AbstractContextManager[None]:
    """A subclass's own method has run by now, so oomguard's call goes to the base class's."""
    return patched(instance, name, MethodType(original, instance))
