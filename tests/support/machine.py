"""A machine with GPUs, physical or simulated, for the tests that run on both kinds."""

import logging
import os

import oomguard
from tests.support import isolation
from tests.support.neighbour import Neighbour


class Machine:
    """`env` puts a child process on the machine. With no arguments, it is the one we are on.

    `uuids` are the GPUs that tests may use, and `scale` multiplies the sizes that they try.
    """

    def __init__(self, env=None, uuids=None, scale=1):
        self.env = env or {}
        self.uuids = uuids or visible_uuids()
        self.scale = scale

    def run(self, function, *arguments, **env):
        """Returns `function(*arguments)`, called in a fresh process on the machine."""
        return isolation.isolated(function, *arguments, env={**self.env, **env})

    def neighbour(self, index, leaving_mib):
        """Starts a process that holds all of `self.uuids[index]` but `leaving_mib`."""
        return Neighbour(self.uuids[index], leaving_mib, {**os.environ, **self.env})


def visible_uuids():
    from oomguard._devices.nvml import read_gpus
    from oomguard._devices.visibility import visible_gpus

    return [gpu.uuid for gpu in visible_gpus(read_gpus())]


class OnLine(logging.Handler):
    """Calls `action` with each line that is logged."""

    def __init__(self, action):
        super().__init__()
        self.emit = lambda record: action(record.getMessage())


def taken_from(uuid):
    [gpu] = [gpu for gpu in oomguard.status().gpus if gpu.uuid == uuid]
    return gpu.total - gpu.free


def error_of(action):
    """What `action()` raises, as text that can leave a child process."""
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
