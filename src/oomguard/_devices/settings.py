"""Reads and writes TensorFlow's device settings, and never overwrites one that the user made."""

import os
from typing import TypeAlias

import tensorflow as tf

from oomguard._compat.tensorflow import context
from oomguard._devices.nvml import Gpu
from oomguard._devices.visibility import visible_gpus
from oomguard._sizes import MIB
from oomguard._types import ConfigProto

PhysicalDevice: TypeAlias = tf.config.PhysicalDevice

_FORCE_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_OWN_RESERVE = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"

# The settings that oomguard made, so that a second call does not mistake them for the user's.
_written: dict[object, object] = {}


def match_gpus(gpus: list[Gpu]) -> dict[PhysicalDevice, Gpu | None]:
    """Pairs each of TensorFlow's physical GPUs with NVML's record of it, or with None if unsure."""
    devices = tf.config.list_physical_devices("GPU")
    visible = visible_gpus(gpus)
    if len(visible) > len(devices):
        # TensorFlow passes over GPUs that are too old or too weak, such as one for the display.
        names = {_name_of(device) for device in devices}
        visible = [gpu for gpu in visible if gpu.name in names]
    # Only CUDA obeys CUDA_VISIBLE_DEVICES: a device plugin may list every GPU.
    for listed in (visible, gpus):
        if len(listed) == len(devices):
            return dict(zip(devices, listed, strict=True))
    return dict.fromkeys(devices)


def own_visible_devices() -> list[PhysicalDevice] | None:
    """The GPUs that the user chose with `set_visible_devices`, if they did."""
    visible = visible_devices()
    untouched = _written.get("visible", tf.config.list_physical_devices("GPU"))
    return None if visible == untouched else visible


def visible_devices() -> list[PhysicalDevice]:
    """The physical GPUs in use, in the order of their logical names."""
    visible = tf.config.get_visible_devices("GPU")
    return [device for device in tf.config.list_physical_devices("GPU") if device in visible]


def set_visible_devices(devices: list[PhysicalDevice]) -> None:
    tf.config.set_visible_devices(devices, "GPU")
    _written["visible"] = visible_devices()


def logical_devices() -> list[tuple[PhysicalDevice, int | None]]:
    """For "GPU:0", "GPU:1" and so on: the physical device, and the limit in bytes if one is set."""
    return [
        (device, None if part is None else int(part.memory_limit * MIB))
        for device in visible_devices()
        for part in tf.config.get_logical_device_configuration(device) or [None]
    ]


def limit_on(device: PhysicalDevice, gpu: Gpu | None) -> int | None:
    """The limit on a physical GPU, from its logical devices or from a memory fraction."""
    if parts := tf.config.get_logical_device_configuration(device):
        return int(sum(part.memory_limit for part in parts) * MIB)
    fraction = context.base_gpu_options().per_process_gpu_memory_fraction
    return int(fraction * gpu.total) if fraction and gpu and gpu.total else None


def own_limit(device: PhysicalDevice) -> str | None:
    """Names the user's setting that decides this GPU's limit, if there is one."""
    parts = tf.config.get_logical_device_configuration(device)
    if parts and parts != _written.get(device):
        return "set_logical_device_configuration"
    if context.base_gpu_options().per_process_gpu_memory_fraction:
        return "per_process_gpu_memory_fraction"
    return _OWN_RESERVE if _OWN_RESERVE in os.environ else None


def set_limit(device: PhysicalDevice, limit: int) -> None:
    _written[device] = [tf.config.LogicalDeviceConfiguration(memory_limit=limit // MIB)]
    tf.config.set_logical_device_configuration(device, _written[device])


def growth() -> bool:
    """Whether the GPUs' allocators take memory as they need it, rather than all at the start."""
    forced = os.environ.get(_FORCE_GROWTH)
    if forced in ("true", "false"):
        return forced == "true"
    own = [tf.config.experimental.get_memory_growth(device) for device in visible_devices()]
    limited = any(limit is not None for _, limit in logical_devices())
    return context.base_gpu_options().allow_growth or (any(own) and not limited)


def set_growth(enable: bool, notes: list[str]) -> None:
    devices = tf.config.list_physical_devices("GPU")
    current = {tf.config.experimental.get_memory_growth(device) for device in devices}
    if own := current - {None, _written.get("growth")}:
        if enable not in own:
            notes.append(f"Your set_memory_growth({not enable}) wins over allow_growth={enable}.")
            enable = not enable
    else:
        _written["growth"] = enable
    context.allow_growth_beside_limits()
    for device in devices:
        tf.config.experimental.set_memory_growth(device, enable)
    if devices and growth() != enable:
        forced = os.environ[_FORCE_GROWTH]
        notes.append(f"Your {_FORCE_GROWTH}={forced} wins over allow_growth={enable}.")


def set_soft_placement(enable: bool, notes: list[str]) -> bool:
    """Returns the setting in force. Unlike the others, it can change at any time."""
    current = context.explicit_soft_placement()
    if current is None or current == _written.get("soft placement"):
        tf.config.set_soft_device_placement(enable)
        _written["soft placement"] = enable
        return enable
    if current != enable:
        notes.append(
            f"Your set_soft_device_placement({current}) wins over soft_placement={enable}."
        )
    return current


def set_fail_fast(enable: bool) -> None:
    """Whether a failed allocation raises at once, or waits ten seconds for memory to be freed."""
    options = context.base_gpu_options().experimental
    if enable or _written.get("fail fast"):
        _written["fail fast"] = options.disallow_retry_on_allocation_failure = enable


def adopt(config: ConfigProto) -> None:
    """Applies a session's GPUs and memory limits to the whole process, as the user's settings."""
    options, count = config.gpu_options, config.device_count.get("GPU")
    if options.visible_device_list or count == 0:
        devices = tf.config.list_physical_devices("GPU")
        named = [index.strip() for index in options.visible_device_list.split(",")][:count]
        wanted = [device for index, device in enumerate(devices) if str(index) in named]
        tf.config.set_visible_devices(wanted, "GPU")
        _written["visible"] = None
    if fraction := options.per_process_gpu_memory_fraction:
        for device in tf.config.list_physical_devices("GPU"):
            if device in _written and not own_limit(device):
                context.remove_limit(device)
        if all(limit is None for _, limit in logical_devices()):
            context.base_gpu_options().per_process_gpu_memory_fraction = fraction
    for device, parts in zip(visible_devices(), options.experimental.virtual_devices, strict=False):
        if parts.memory_limit_mb:
            limits = map(tf.config.LogicalDeviceConfiguration, parts.memory_limit_mb)
            tf.config.set_logical_device_configuration(device, list(limits))


def _name_of(device: PhysicalDevice) -> str | None:
    try:
        return tf.config.experimental.get_device_details(device).get("device_name")
    except tf.errors.OpError:
        return None
