"""Reading and changing state of the eager context that `tf.config` does not expose."""

from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib, session
from tensorflow.python.eager import context
from tensorflow.python.util import _pywrap_util_port


def devices_listed() -> bool:
    """Whether TensorFlow has asked CUDA for its GPUs, which fixes their number and order."""
    return context.context()._physical_devices is not None


def eager_started() -> bool:
    return context.context()._context_handle is not None


def allocators_exist() -> bool:
    """Whether the eager context or a v1 session has started. The first one sizes the allocators."""
    return eager_started() or session._python_session_create_counter.get_cell().value() > 0


def onednn_enabled() -> bool:
    """Whether oneDNN is on. Asking may lock it in: `TF_ENABLE_ONEDNN_OPTS` is read only once."""
    return _pywrap_util_port.IsMklEnabled()


def explicit_soft_placement() -> bool | None:
    """What `set_soft_device_placement` was given, or None if it was never called."""
    return context.context()._soft_device_placement


def effective_config() -> Any:
    """A `ConfigProto` with every `tf.config` setting, as a session with no config would get."""
    return context.context().config


def base_gpu_options() -> Any:
    """The `GPUOptions` that the public settings are merged into. Changes to it take effect."""
    eager = context.context()
    if eager._config is None:
        eager._config = tf.compat.v1.ConfigProto()
    return eager._config.gpu_options


def allow_growth_beside_limits() -> None:
    """Makes `set_memory_growth` work on a GPU that has a limit.

    TensorFlow drops growth when a limit follows it and raises when it follows a limit, although
    the allocator supports both at once. Many scripts call it, and must go on working.
    """
    eager = context.context()

    def set_memory_growth(device: Any, enable: bool) -> None:
        limits, eager._virtual_device_map = eager._virtual_device_map, {}
        try:
            type(eager).set_memory_growth(eager, device, enable)
        finally:
            eager._virtual_device_map = limits
        base_gpu_options().allow_growth = enable

    eager.set_memory_growth = set_memory_growth


def remove_limit(device: Any) -> None:
    """Undoes `set_logical_device_configuration`, which cannot stand beside a memory fraction."""
    context.context()._virtual_device_map.pop(device, None)


def allocator_limits() -> dict[str, int]:
    """The limit that each GPU's allocator really has, by names such as "GPU:0"."""
    devices = device_lib.list_local_devices(effective_config())
    return {
        device.name.removeprefix("/device:"): device.memory_limit
        for device in devices
        if device.device_type == "GPU"
    }
