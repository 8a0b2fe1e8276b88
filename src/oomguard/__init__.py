"""The TensorFlow training run you asked for, on the memory you have."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from oomguard._devices.configure import Configuration as Configuration
    from oomguard._devices.configure import configure as configure
    from oomguard._devices.status import Status as Status
    from oomguard._devices.status import status as status
    from oomguard._diagnosis.result import Diagnosis as Diagnosis
    from oomguard._errors import OutOfMemoryError as OutOfMemoryError
    from oomguard._footprint.estimate import estimate as estimate
    from oomguard._footprint.result import Footprint as Footprint
    from oomguard._harnesses.custom_loop import step as step
    from oomguard._harnesses.estimator import train as train
    from oomguard._harnesses.keras_callback import OOMGuard as OOMGuard
    from oomguard._harnesses.keras_methods import evaluate as evaluate
    from oomguard._harnesses.keras_methods import fit as fit
    from oomguard._harnesses.keras_methods import predict as predict
    from oomguard._harnesses.retry import retry as retry
    from oomguard._harnesses.session import session as session
    from oomguard._policy import Policy as Policy
    from oomguard._recovery.explain import explain as explain
    from oomguard._report import Event as Event
    from oomguard._report import Report as Report

# Names load on first use, so that `import oomguard` does not import TensorFlow.
_HOMES = {
    "Configuration": "_devices.configure",
    "Diagnosis": "_diagnosis.result",
    "Event": "_report",
    "Footprint": "_footprint.result",
    "OOMGuard": "_harnesses.keras_callback",
    "OutOfMemoryError": "_errors",
    "Policy": "_policy",
    "Report": "_report",
    "Status": "_devices.status",
    "configure": "_devices.configure",
    "estimate": "_footprint.estimate",
    "evaluate": "_harnesses.keras_methods",
    "explain": "_recovery.explain",
    "fit": "_harnesses.keras_methods",
    "predict": "_harnesses.keras_methods",
    "retry": "_harnesses.retry",
    "session": "_harnesses.session",
    "status": "_devices.status",
    "step": "_harnesses.custom_loop",
    "train": "_harnesses.estimator",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'oomguard' has no attribute {name!r}")
    return getattr(_import_module(f"oomguard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
