"""The TensorFlow training run you asked for, on the memory you have."""

import ast as _ast
from importlib import import_module as _import_module
from pkgutil import get_data as _get_data
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from oomguard._devices.configuration import Configuration as Configuration
    from oomguard._devices.configure import configure as configure
    from oomguard._devices.status import Status as Status
    from oomguard._devices.status import status as status
    from oomguard._diagnosis.result import Diagnosis as Diagnosis
    from oomguard._errors import OutOfMemoryError as OutOfMemoryError
    from oomguard._footprint.estimate import estimate as estimate
    from oomguard._footprint.result import Footprint as Footprint
    from oomguard._integrations.custom_loop import step as step
    from oomguard._integrations.explain import explain as explain
    from oomguard._integrations.keras.callback import OOMGuard as OOMGuard
    from oomguard._integrations.keras.methods import evaluate as evaluate
    from oomguard._integrations.keras.methods import fit as fit
    from oomguard._integrations.keras.methods import predict as predict
    from oomguard._integrations.retry import retry as retry
    from oomguard._integrations.tf1.session import session as session
    from oomguard._integrations.tf1.train import train as train
    from oomguard._policy import Policy as Policy
    from oomguard._report import Event as Event
    from oomguard._report import Report as Report

# The imports above never run, so that `import oomguard` does not import TensorFlow. They are read
# from this file's source instead, and each name is loaded from its module on first use.
_MODULES = {
    alias.name: str(node.module)
    for node in _ast.walk(_ast.parse(_get_data(__name__, "__init__.py") or b""))
    if isinstance(node, _ast.ImportFrom)
    for alias in node.names
    if alias.asname == alias.name
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'oomguard' has no attribute {name!r}")
    return getattr(_import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
