"""`oomguard.configure`: the devices' settings, and a place for variables that they cannot hold."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from oomguard._devices import configure as devices
from oomguard._integrations.building import build_on_host_when_full

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _then_build_on_host(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result = function(*args, **kwargs)
        build_on_host_when_full()
        return result

    return wrapper


configure = _then_build_on_host(devices.configure)
