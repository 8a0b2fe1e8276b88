"""Asks CUDA's driver which GPUs it sees, in its order. A child process runs this as a script."""

import ctypes
import subprocess
import sys
import uuid

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CHILD_TIMEOUT = 60


def gpus_in_this_process() -> list[str] | None:
    """The UUIDs of CUDA's GPUs, or None while CUDA has not started here. Does not start it."""
    try:
        return _uuids(ctypes.CDLL(_LIBRARY))
    except OSError:
        return None


def gpus_in_a_child() -> list[str] | None:
    """The UUIDs that CUDA would see. Starting CUDA in this process would freeze the list."""
    command = [sys.executable, "-I", __file__]
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=_CHILD_TIMEOUT
        ).split()
    except (OSError, subprocess.SubprocessError):
        return None


def _uuids(driver: ctypes.CDLL) -> list[str] | None:
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return None
    # Only `cuDeviceGetUuid_v2` tells MIG instances apart.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    uuids = []
    for ordinal in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) != 0 or get_uuid(raw, device) != 0:
            return None
        uuids.append(str(uuid.UUID(bytes=raw.raw)))
    return uuids


if __name__ == "__main__":
    library = ctypes.CDLL(_LIBRARY)
    library.cuInit(0)
    print(*_uuids(library) or [])
