"""The parent of `oomguard run`: it forwards signals to the child, and explains why it died."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress

from oomguard._cli.death import KillWatch, explain_death
from oomguard._cli.relay import Relay

_FORWARDED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_SECONDS_BETWEEN_LOOKS = 0.1
_PR_SET_PDEATHSIG = 1
_IDLE = "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); sys.stdin.read()"


def supervise(command: list[str]) -> int:
    """Runs `command`, and ends as it did: with its exit status, or by its signal."""
    relay, kills = Relay(), KillWatch()
    signal.signal(signal.SIGWINCH, lambda *_: relay.copy_window_size())
    received: list[int] = []
    for number in _FORWARDED:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup: the child inherits it
            signal.signal(number, lambda number, _: received.append(number))

    witness = _Witness()
    child = subprocess.Popen(
        command, stdout=relay.stdout, stderr=relay.stderr, close_fds=False, preexec_fn=_die_with_us
    )
    os.close(relay.stderr)
    while child.poll() is None:
        relay.pass_on(_SECONDS_BETWEEN_LOOKS)
        kills.look(child.pid)
        while received:
            oldest = received.pop(0)
            if not witness.was_hit_by(oldest):
                child.send_signal(oldest)
    relay.drain()
    witness.dismiss()
    if child.returncode >= 0:
        return child.returncode

    if verdict := explain_death(-child.returncode, relay.recent_output(), kills):
        with suppress(OSError):
            print(f"\noomguard: {verdict}", file=sys.stderr, flush=True)
    return _die_by(-child.returncode)


class _Witness:
    """An idle process beside the child, which tells whether a signal went to the whole group.

    Ctrl-C and schedulers signal every process. Forwarding such a signal would deliver it twice,
    and interrupt the handler that is saving the user's checkpoint.
    """

    def __init__(self) -> None:
        self._process = self._start()

    def was_hit_by(self, number: int) -> bool:
        try:
            status = self._process.wait(timeout=0.25)
        except subprocess.TimeoutExpired:
            return False
        self.dismiss()
        self._process = self._start()
        return status == -number

    def dismiss(self) -> None:
        self._process.communicate()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        idle = [sys.executable, "-I", "-S", "-c", _IDLE]
        silent = subprocess.DEVNULL
        return subprocess.Popen(idle, stdin=subprocess.PIPE, stdout=silent, stderr=silent)


def _die_with_us() -> None:
    """Has Linux kill the child if the parent is killed, or the child would keep its GPU memory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _die_by(number: int) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # do not overwrite the child's core dump
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number  # a container's first process is immune to its own signals
