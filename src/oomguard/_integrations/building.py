"""Letting Keras build and load models that are larger than the device."""

import functools
from types import ModuleType

from oomguard._compat.interfaces import why_unsupported
from oomguard._integrations.on_import import on_import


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
