"""Explains why the script died of a signal. SIGKILL alone does not prove that memory ran out."""

import re
import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from oomguard._devices.host import host_memory, memory_cgroups
from oomguard._diagnosis.explain import diagnose
from oomguard._diagnosis.result import Diagnosis
from oomguard._sizes import format_size

_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_COUNTER_FILES = {"cgroup2": "memory.events", "cgroup": "memory.oom_control"}
_SECONDS_BETWEEN_LOOKS = 1
# The kernel counts an OOM kill at once, but a large process can take this long to exit.
_SECONDS_TO_DIE = 20
_NEARLY_ALL = 0.9


class KillWatch:
    """Polls the kernel's count of OOM kills and the child's RAM use. `root` contains `proc`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        groups = (folder / _COUNTER_FILES[kind] for kind, folder in memory_cgroups(root))
        # Prefer the innermost cgroup: the machine's counter also counts other people's processes.
        files = (*groups, root / "proc/vmstat")
        self._counter = next((file for file in files if _kills(file) is not None), None)
        self._count = _kills(self._counter)
        self._rose_at = self._looked_at = -float("inf")
        self._resident = 0

    def look(self, pid: int) -> None:
        if time.monotonic() - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            self._looked_at = time.monotonic()
            self._read_counter()
            with suppress(psutil.Error):
                self._resident = psutil.Process(pid).memory_info().rss or self._resident

    def evidence(self) -> list[str]:
        """Returns the evidence, if any, that the kernel's OOM killer has just ended the child."""
        self._read_counter()
        total = host_memory(self._root).total
        size = f"The script last held {format_size(self._resident)} of {format_size(total)} of RAM."
        if time.monotonic() - self._rose_at < _SECONDS_TO_DIE:
            return [f"The kernel counted an OOM kill as it died ({self._counter}).", size]
        return [size] if self._resident > _NEARLY_ALL * total else []

    def _read_counter(self) -> None:
        count = _kills(self._counter)
        if (count or 0) > (self._count or 0):
            self._count, self._rose_at = count, time.monotonic()


def explain_death(number: int, recent_output: str, kills: KillWatch) -> str | None:
    """Returns what to tell the user, or None for a deliberate signal, such as Ctrl-C."""
    if number == signal.SIGKILL:
        evidence = kills.evidence()
        if not evidence:
            return "The script was killed (SIGKILL). Nothing shows that it was for memory."
        diagnosis = diagnose(f"{recent_output}\nKilled")
        if diagnosis.cause != "host-memory":  # the output was about an error that it survived
            diagnosis = diagnose("Killed")
        remedies = [remedy for remedy in diagnosis.remedies if "(not-oom)" not in remedy]
        proven = replace(diagnosis, evidence=evidence, other_causes=[], remedies=remedies)
        return f"The script was killed (SIGKILL).\n{proven}"
    if not (crash := diagnose_crash(number, recent_output)):
        return None
    died = f"The script died of {signal.Signals(number).name}."
    if not crash.is_oom:
        return f"{died} Its last output shows no out-of-memory error."
    return f"{died}\n{crash}"


def diagnose_crash(number: int, recent_output: str) -> Diagnosis | None:
    """Diagnoses a crash such as SIGABRT or SIGSEGV. Returns None for any other signal."""
    return diagnose(recent_output) if number in _CRASHES else None


def _kills(counter: Path | None) -> int | None:
    with suppress(OSError):
        if counter and (match := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE)):
            return int(match[1])
    return None
