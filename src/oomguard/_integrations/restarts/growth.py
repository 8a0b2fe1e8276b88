"""Predicts an OOM kill from how host memory grows with each epoch. No TensorFlow."""

from collections.abc import Sequence
from contextlib import suppress

import psutil

from oomguard._devices.host import HostMemory
from oomguard._sizes import MIB

_LEAST_GROWTH = 8 * MIB  # Python's heap creeps by less
_SAFETY_FACTOR = 1.5  # an epoch's peak is above what it keeps
_RESERVE_SHARE, _MOST_RESERVE = 0.02, 256 * MIB


def fatal_growth(held: Sequence[int], host: HostMemory) -> int | None:
    """Returns the last epoch's growth, if another such epoch might not fit.

    `held` is the memory at the end of each epoch. The first epoch's own growth says nothing, since
    it includes compiling and caches.

    >>> fatal_growth([900 * MIB, 1200 * MIB], HostMemory(total=1600 * MIB, available=400 * MIB))
    314572800
    """
    growth = held[-1] - held[-2] if len(held) > 1 else 0
    needed = _SAFETY_FACTOR * growth + min(_RESERVE_SHARE * host.total, _MOST_RESERVE)
    return growth if growth >= _LEAST_GROWTH and needed > host.available else None


def memory_held() -> int:
    """Returns the resident memory of this process, and of workers that load its data."""
    process, held = psutil.Process(), 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            held += member.memory_info().rss
    return held
