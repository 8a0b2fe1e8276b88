"""Waits for GPUs to have enough free memory, by polling. No process is ever signalled."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from oomguard._devices.choice import Candidates, Request, choose, describe_usage, is_usable
from oomguard._devices.nvml import Gpu, read_gpus
from oomguard._messages import logger

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BETWEEN_LINES = 30


def wait_for_memory(
    request: Request,
    among: Candidates,
    read: Callable[[], list[Gpu]] = read_gpus,
    report: Callable[[str], object] = logger.info,
) -> tuple[list[Gpu] | None, Candidates]:
    """Returns the GPUs to take, or None once `request.wait` is over, and the last reading."""
    started = next_line = time.monotonic()
    while (chosen := choose(request, among)) is None:
        now = time.monotonic()
        left = request.wait - (now - started)
        if left <= 0 or not could_ever_fit(request, among):
            break
        if now >= next_line:
            full = [describe_usage(gpu) for gpu in among.gpus if not is_usable(request, gpu)]
            progress = f"{now - started:.0f} of {request.wait:g} s"
            report(f"Waiting for GPU memory ({progress}). {'. '.join(full)}.")
            next_line = now + _SECONDS_BETWEEN_LINES
        time.sleep(min(_SECONDS_BETWEEN_LOOKS, left))
        among = among.refreshed(read())
    return chosen, among


def could_ever_fit(request: Request, among: Candidates) -> bool:
    """Whether the request would be met if every other process left."""
    emptied = [replace(gpu, free=gpu.total, processes=[]) for gpu in among.gpus]
    return choose(request, replace(among, gpus=emptied)) is not None


def read_counting_own_as_free() -> list[Gpu]:
    """Reads the GPUs, counting this process's memory as free, since TensorFlow can reuse it."""
    return [gpu.without(os.getpid()) for gpu in read_gpus()]
