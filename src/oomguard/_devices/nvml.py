"""All calls to NVML. Nothing here raises: a value that the driver does not report is None."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

import pynvml

from oomguard._devices.host import host_memory
from oomguard._devices.processes import Process, identify
from oomguard._sizes import format_size

_Handle: TypeAlias = Any  # NVML's opaque pointer to a GPU.

_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
_handles: dict[str, _Handle] = {}  # by UUID


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU, or a MIG instance of one. Sizes are in bytes.

    Attributes:
        index: NVML's number, as nvidia-smi shows it. CUDA may number the GPUs differently.
            MIG instances have the index of their GPU.
        compute_mode: "default", "exclusive" (one process at a time) or "prohibited".
        unified: Whether its memory is the host's.
    """

    index: int
    uuid: str | None = None
    name: str | None = None
    total: int | None = None
    free: int | None = None
    processes: list[Process] = field(default_factory=list)
    pci_bus_id: str | None = None
    compute_capability: tuple[int, int] | None = None
    compute_mode: str | None = None
    unified: bool = False

    @property
    def label(self) -> str:
        return f"GPU {self.index} ({self.name})" if self.name else f"GPU {self.index}"

    @property
    def is_mig(self) -> bool:
        return (self.uuid or "").startswith("MIG-")

    @property
    def cuda_name(self) -> str:
        """Its entry in CUDA_VISIBLE_DEVICES, which takes no UUID that lacks a prefix."""
        uuid = self.uuid or ""
        return uuid if uuid.startswith(("GPU-", "MIG-")) else str(self.index)

    def without(self, pid: int) -> "Gpu":
        """The GPU as it would be if the process `pid` freed its memory."""
        held = sum(process.used or 0 for process in self.processes if process.pid == pid)
        others = [process for process in self.processes if process.pid != pid]
        return replace(self, free=None if self.free is None else self.free + held, processes=others)

    def __str__(self) -> str:
        if self.total is None or self.free is None:
            return f"{self.label}: memory unknown"
        mode = f", {self.compute_mode} mode" if self.compute_mode not in (None, "default") else ""
        return f"{self.label}: {format_size(self.free)} free of {format_size(self.total)}{mode}"


def read_gpus(notes: list[str] | None = None) -> list[Gpu]:
    """Returns every GPU. Why any part of the answer is missing is added to `notes`."""
    notes = [] if notes is None else notes
    try:
        _open()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        notes.append("No NVIDIA driver is installed.")
        return []
    except pynvml.NVMLError as error:
        notes.append(f"The NVIDIA driver does not answer: {_reason(error)}.")
        return []
    return [gpu for index in range(count) for gpu in _read_gpu(index, notes)]


def read_usage(uuid: str) -> tuple[int | None, dict[int, int | None]]:
    """A GPU's free memory and each process's use by pid, quickly. Call `read_gpus` once first."""
    handle = _handles[uuid]
    return _memory(handle, "", [])[1], _usage_by_pid(handle) or {}


@cache
def _open() -> None:
    pynvml.nvmlInit()


def _read_gpu(index: int, notes: list[str]) -> list[Gpu]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        notes.append(f"GPU {index} cannot be read: {_reason(error)}.")
        return [Gpu(index=index)]

    pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    gpu = Gpu(
        index=index,
        pci_bus_id=_text(pci.busId) if pci else None,
        compute_capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        compute_mode=_COMPUTE_MODES.get(_ask(pynvml.nvmlDeviceGetComputeMode, handle)),
    )
    instances = _mig_instances(handle)
    if instances:
        notes.append(f"GPU {index} is split by MIG, so each of its instances is listed.")
    return [_read_device(gpu, device, notes) for device in instances or [handle]]


def _read_device(gpu: Gpu, handle: _Handle, notes: list[str]) -> Gpu:
    uuid = _ask(pynvml.nvmlDeviceGetUUID, handle)
    if uuid:
        _handles[uuid] = handle
    total, free, unified = _memory(handle, gpu.label, notes)
    usage = _usage_by_pid(handle)
    if usage is None:
        notes.append(f"The driver does not say which processes use {gpu.label}.")
    computing = {entry.pid for entry in _running("Compute", handle) or ()}
    processes = [
        replace(identify(pid, used), computes=pid in computing)
        for pid, used in (usage or {}).items()
    ]
    processes.sort(key=lambda process: -(process.used or 0))
    name = _ask(pynvml.nvmlDeviceGetName, handle)
    return replace(
        gpu, uuid=uuid, name=name, total=total, free=free, processes=processes, unified=unified
    )


def _mig_instances(handle: _Handle) -> list[_Handle]:
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    return [instance for instance in found if instance is not None]


def _memory(handle: _Handle, label: str, notes: list[str]) -> tuple[int | None, int | None, bool]:
    """Returns the total, what is free, and whether those are the host's."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        if memory.total:
            return memory.total, memory.free, False
    except pynvml.NVMLError_NotSupported:
        pass
    except pynvml.NVMLError as error:
        notes.append(f"The memory of {label} cannot be read: {_reason(error)}.")
        return None, None, False
    notes.append(f"{label} has no memory of its own, so its figures are the host's.")
    host = host_memory()
    return host.total, host.available, True


def _usage_by_pid(handle: _Handle) -> dict[int, int | None] | None:
    computing = _running("Compute", handle)
    if computing is None:
        return None
    entries = (_running("Graphics", handle) or []) + computing
    return {entry.pid: entry.usedGpuMemory for entry in entries}


def _running(kind: str, handle: _Handle) -> list[pynvml.nvmlFriendlyObject] | None:
    for version in ("v3", "v2"):  # drivers before 510 have only the second
        function = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None)
        if (entries := _ask(function, handle)) is not None:
            return entries
    return None


def _ask(function: Callable[..., Any] | None, *arguments: object) -> Any:
    try:
        return _text(function(*arguments)) if function else None
    except (pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers garble the GPU's name
        return None


def _text(answer: Any) -> Any:
    """The old `pynvml` distribution, which shadows nvidia-ml-py, answers in bytes."""
    return answer.decode() if isinstance(answer, bytes) else answer


def _reason(error: Exception) -> str:
    if isinstance(error, pynvml.NVMLError_LibRmVersionMismatch):
        return "its library and kernel module differ in version, as after an update with no reboot"
    try:
        return str(error).lower()
    except pynvml.NVMLError:  # the binding asks the driver for the rarer messages
        return type(error).__name__
