"""`oomguard.configure`: the devices' settings, and a place for variables that they cannot hold."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

from oomguard._compat.interfaces import why_unsupported
from oomguard._devices import configure as devices
from oomguard._integrations.on_import import on_import

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@functools.cache
def build_on_host_when_full() -> None:
    """From now on, Keras creates a variable on the host if the device cannot hold it."""

    def patch(keras: ModuleType) -> None:
        if keras.backend.backend() == "tensorflow" and not why_unsupported():
            from oomguard._compat.keras.creation import around_each_new_variable, assign_on_cpu
            from oomguard._execution.offload.building import created_where_it_fits

            around_each_new_variable(keras, created_where_it_fits)
            assign_on_cpu(keras)

    on_import("keras", patch)
    on_import("tf_keras", patch)


def _then_build_on_host(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result = function(*args, **kwargs)
        build_on_host_when_full()
        return result

    return wrapper


configure = _then_build_on_host(devices.configure)
