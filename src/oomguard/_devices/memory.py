"""How much memory this process's allocators hold, and how much they can get."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import tensorflow as tf

from oomguard._compat.tensorflow import context
from oomguard._devices import choice, settings
from oomguard._devices.allocation import take
from oomguard._devices.cpu_cap import cpu_cap
from oomguard._devices.host import host_memory
from oomguard._devices.nvml import Gpu, read_gpus, read_usage
from oomguard._devices.taking import earlier

_highest_ever: defaultdict[str, int] = defaultdict(int)
_highest_since_mark: defaultdict[str, int] = defaultdict(int)
_own_pids: dict[str | None, int] = {}


@dataclass(frozen=True)
class Memory:
    """One device's memory at one moment, in bytes.

    Attributes:
        capacity: The most that the allocator can hold right now, what is in use included. On a
            GPU with growth it falls when another process takes memory, and rises when it exits.
        in_use: What live tensors take. None if the allocator has no statistics.
        peak: The highest `in_use` since `reset_peak`.
        limit: The allocator's own limit, configured or TensorFlow's default.
    """

    device: str
    capacity: int
    in_use: int | None
    peak: int | None
    limit: int | None

    @property
    def available(self) -> int:
        return max(0, self.capacity - (self.in_use or 0))


def training_device() -> str:
    """Where TensorFlow puts a model that is given no device."""
    return "GPU:0" if settings.visible_devices() else "CPU:0"


def measure(device: str | None = None) -> Memory:
    """Reads a device by its short or full name. It never initialises TensorFlow.

    A GPU that does not exist reads as the CPU, where soft placement would put its work.
    """
    name = _short_name(device)
    return _measure_gpu(name) if name.startswith("GPU") else _measure_cpu(name)


def remeasure(earlier: Memory) -> Memory:
    """Reads only the allocator's own counters again. Unlike `measure`, it makes no NVML call."""
    if earlier.in_use is None:
        return earlier
    in_use, peak = _statistics("CPU:0" if "CPU" in earlier.device else earlier.device)
    return replace(earlier, in_use=in_use, peak=peak)


def reset_peak(device: str | None = None) -> None:
    """Lowers `peak` to what is in use. `highest_since_mark` goes on remembering it."""
    name = _short_name(device)
    if measure(name).peak is not None:
        forget_peak(name)


def forget_peak(device: str) -> None:
    """As `reset_peak`, but without reading the peak first, so `highest_since_mark` misses it."""
    if context.eager_started():
        with suppress(ValueError, tf.errors.OpError):  # The allocator keeps no statistics.
            tf.config.experimental.reset_memory_stats(_short_name(device))


def grows_within_a_limit(device: str) -> bool:
    """Without a limit, a large region could take the memory that cuBLAS and cuDNN start in."""
    name = _short_name(device)
    if "GPU" not in name or not settings.growth():
        return False
    return settings.logical_devices()[int(name.removeprefix("GPU:"))][1] is not None


def take_as_one_region(device: str, size: int) -> bool:
    """Allocates and frees `size` bytes, which leaves them in the pool. Returns whether they fit."""
    name = _short_name(device)
    in_use = measure(name).in_use or 0
    try:
        with tf.device(name):
            take(size - size % 1024)
    except tf.errors.ResourceExhaustedError:
        return False
    forget_peak(name)
    _highest_ever[name] = max(_highest_ever[name], in_use + size)
    return True


def mark() -> dict[str, int]:
    """Restarts `highest_since_mark`, and returns the bytes in use on each device."""
    for name in _device_names():
        reset_peak(name)
    _highest_since_mark.clear()
    return highest_since_mark()


def highest_since_mark() -> dict[str, int]:
    """The peak since `mark` on each device that has statistics, whatever `reset_peak` did."""
    counted = [name for name in _device_names() if measure(name).peak is not None]
    return {name: _highest_since_mark[name] for name in counted}


def own_pid(uuid: str | None, pids: Collection[int]) -> int:
    """This process's id among a GPU's `pids`, which in a container may be the host's ids."""
    newcomers = set(pids) - {it.pid for it in (earlier[uuid].processes if uuid in earlier else ())}
    if os.getpid() not in pids and len(newcomers) == 1 and context.allocators_exist():
        _own_pids.setdefault(uuid, *newcomers)
    return os.getpid() if os.getpid() in pids else _own_pids.get(uuid, os.getpid())


def _device_names() -> list[str]:
    return [f"GPU:{index}" for index, _ in enumerate(settings.logical_devices())] or ["CPU:0"]


def _short_name(device: str | None) -> str:
    match = re.search(r"([CG]PU)(?::(\d+))?$", (device or "").upper())
    if not match:
        return training_device()
    name = f"{match[1]}:{match[2] or 0}"
    return name if match[1] == "CPU" or name in _device_names() else "CPU:0"


def _statistics(name: str) -> tuple[int | None, int | None]:
    if not context.allocators_exist():
        return 0, 0
    try:
        info = tf.config.experimental.get_memory_info(name)
    except (ValueError, tf.errors.OpError):
        return None, None
    for highest in (_highest_ever, _highest_since_mark):
        highest[name] = max(highest[name], info["peak"])
    return info["current"], info["peak"]


def _measure_cpu(name: str) -> Memory:
    cap = cpu_cap()
    in_use, peak = _statistics("CPU:0") if cap else (None, None)  # logical CPUs share an allocator
    if cap is None or in_use is None:
        return Memory(name, host_memory().available, None, None, None)
    return Memory(name, cap, in_use, peak, cap)


def _measure_gpu(name: str) -> Memory:
    device, limit = settings.logical_devices()[int(name.removeprefix("GPU:"))]
    gpu = _matched_gpus()[device]
    started = context.allocators_exist()
    limit = (_allocator_limits().get(name) if started else None) or limit
    limit = limit or settings.limit_on(device, gpu)
    in_use, peak = _statistics(name)
    free, usage = read_usage(gpu.uuid) if gpu and gpu.uuid else (None, {})
    if gpu is None or free is None:
        return Memory(name, limit or host_memory().available, in_use, peak, limit)

    if not started:
        reachable = free - choice.reserve(gpu, free)
    elif limit and not settings.growth():
        reachable = limit  # without growth, the allocator took its whole limit at the start
    else:
        own, before = usage.get(own_pid(gpu.uuid, usage)), earlier.get(gpu.uuid, gpu)
        reachable = free + choice.pool_size(before, free, own, _highest_ever[name])
    return Memory(name, max(0, min(limit or reachable, reachable)), in_use, peak, limit)


@cache
def _matched_gpus() -> dict[settings.PhysicalDevice, Gpu | None]:
    return settings.match_gpus(read_gpus())


@cache
def _allocator_limits() -> dict[str, int]:
    try:
        return context.allocator_limits()
    except (RuntimeError, tf.errors.OpError):  # a session has numbered the GPUs another way
        return {}
