"""Works out which GPUs CUDA shows to this process, and in what order."""

import os
import re

from oomguard._devices import cuda
from oomguard._devices.nvml import Gpu

VARIABLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus(gpus: list[Gpu]) -> list[Gpu]:
    """Returns the GPUs that this process may use, in CUDA's order if that is already fixed."""
    gpus = sorted((gpu for gpu in gpus if gpu.uuid), key=lambda gpu: gpu.pci_bus_id or "")
    if not gpus:
        return []
    value = os.environ.get(VARIABLE)
    uuids = cuda.gpus_in_this_process()
    if uuids is None and value is not None and _only_cuda_knows(value, gpus):
        uuids = cuda.gpus_in_a_child()
    if uuids is None:
        return gpus if value is None else parse_visible_devices(value, gpus)
    return [gpu for uuid in uuids for gpu in gpus if str(gpu.uuid).endswith(uuid)]


def parse_visible_devices(value: str, gpus: list[Gpu]) -> list[Gpu]:
    """Reads the variable as CUDA does, given the GPUs in the order that CUDA numbers them.

    The list ends at the first entry that names no GPU or changes from numbers to UUIDs, and a
    repeated entry hides everything.
    """
    entries = [entry.strip() for entry in value.split(",")]
    numbered = _number(entries[0]) is not None
    visible: list[Gpu] = []
    for entry in entries:
        if numbered:
            matches = [gpu for ordinal, gpu in enumerate(gpus) if ordinal == _number(entry)]
        else:
            matches = with_uuid(entry, gpus)
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible += matches
    return visible


def with_uuid(prefix: str, gpus: list[Gpu]) -> list[Gpu]:
    """The GPUs whose UUID starts with `prefix`, which includes the "GPU-" or "MIG-"."""
    if not re.match(r"(GPU|MIG)-.", prefix):
        return []
    return [gpu for gpu in gpus if (gpu.uuid or "").lower().startswith(prefix.lower())]


def _number(entry: str) -> int | None:
    digits = re.match(r"\+?[0-9]+", entry)  # CUDA ignores what follows them
    return int(digits[0]) if digits else None


def _only_cuda_knows(value: str, gpus: list[Gpu]) -> bool:
    """Whether `value` depends on CUDA's own fastest-first order, or names MIG in an old form."""
    if any(gpu.is_mig for gpu in gpus):
        return not re.fullmatch(r"\s*(MIG-[0-9a-f-]+)?\s*", value)
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    alike = len({gpu.name for gpu in gpus}) == 1
    return _number(value.strip()) is not None and not (by_bus or alike)
