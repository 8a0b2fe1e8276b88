"""Finds the user and the command behind a process id that NVML reports."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass

import psutil

from oomguard._diagnosis.result import printable
from oomguard._sizes import format_size

# Linux gives the machine's own PID namespace this fixed number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_COMMAND_WIDTH = 60


@dataclass(frozen=True)
class Process:
    """A process that holds memory on a GPU. Whatever cannot be known is None.

    Attributes:
        computes: Whether it uses CUDA, and not graphics alone.
    """

    pid: int
    used: int | None
    user: str | None = None
    command: str | None = None
    computes: bool = True

    def __str__(self) -> str:
        # Another user wrote the command, so it must not send control codes to the terminal.
        command = printable(" ".join((self.command or "").split()))
        if len(command) > _COMMAND_WIDTH:
            command = command[: _COMMAND_WIDTH - 3] + "..."
        who = ", ".join(filter(None, [self.user, command])) or "not visible from here"
        used = "an unknown amount" if self.used is None else format_size(self.used)
        return f"pid {self.pid} ({who}) holds {used}"


def identify(pid: int, used: int | None) -> Process:
    """Adds the owner and the command, unless `pid` may be from another PID namespace."""
    user = command = None
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if _sees_host_pids() or _has_driver_loaded(pid):
            user = process.username()
            command = _short_command(process.cmdline()) or process.name()
    return Process(pid, used, user, command)


def _sees_host_pids() -> bool:
    return sys.platform != "linux" or os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE


def _has_driver_loaded(pid: int) -> bool:
    """In a container NVML may give the host's ids, which can match an unrelated process."""
    with open(f"/proc/{pid}/maps", "rb") as mappings:
        return any(b"/libcuda.so" in line or b"/dev/nvidia" in line for line in mappings)


def _short_command(words: list[str]) -> str:
    return " ".join([os.path.basename(word) for word in words[:1]] + words[1:])
