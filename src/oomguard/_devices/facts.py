"""Reads the facts about a device that a diagnosis needs, from NVML and the allocator."""

from typing import Any

from oomguard._devices import configure, settings
from oomguard._devices.host import host_memory
from oomguard._devices.memory import measure, own_pid
from oomguard._devices.nvml import read_gpus
from oomguard._diagnosis.facts import LiveFacts


def live_facts(device: str | None = None, **known: Any) -> LiveFacts:
    """Returns the state of `device` now. `known` adds other fields, or replaces these."""
    memory = measure(device)
    facts = _gpu(memory.device) if memory.device.startswith("GPU") else _host(memory.limit)
    allocator = {"device": memory.device, "limit": memory.limit, "in_use": memory.in_use}
    return LiveFacts(**{**allocator, **facts, **known})


def _host(cap: int | None) -> dict[str, Any]:
    host = host_memory()
    return {"total": host.total, "free": host.available, "limit_is_users": cap is not None}


def _gpu(name: str) -> dict[str, Any]:
    device, _ = settings.logical_devices()[int(name.removeprefix("GPU:"))]
    gpu = settings.match_gpus(read_gpus())[device]
    asked_for = settings.own_limit(device) or (
        configure._request and configure._request.memory_limit
    )
    facts: dict[str, Any] = {"limit_is_users": bool(asked_for)}
    if gpu is None:
        return facts
    own = own_pid(gpu.uuid, [process.pid for process in gpu.processes])
    others = [process for process in gpu.processes if process.pid != own]
    facts |= {"total": gpu.total, "free": gpu.free, "holders": tuple(map(str, others))}
    # In a container the list may be empty or partial, so subtract this process's own use.
    used = next((process.used for process in gpu.processes if process.pid == own), None)
    if used is not None and gpu.total and gpu.free is not None:
        facts["held_by_others"] = max(gpu.total - gpu.free - used, 0)
    return facts
