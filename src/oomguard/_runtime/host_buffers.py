"""Host memory that is used again, for what leaves the device in every step.

New memory costs a page fault for every page, which takes longer than the copy into it.
"""

import threading
import weakref

import numpy as np

from oomguard._types import Array


class HostBuffers:
    """Lends out memory, and takes it back once nothing refers to it.

    It never holds more than has been on loan at one time, so a plan's host budget still holds.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[memoryview]] = {}
        self._releases = 0
        # Only lending takes the lock. The garbage collector may call the rest at any moment.
        self._lending = threading.Lock()

    def lend(self, size: int) -> Array:
        """Returns `size` uninitialised bytes."""
        with self._lending:
            spare = self._spare.setdefault(size, [])
            if not spare:
                self._free(size)
            memory = spare.pop() if spare else np.empty(size, np.uint8).data
        # Every view of `loan` keeps it alive, since its base is not an array.
        loan = np.frombuffer(memory, np.uint8)
        weakref.finalize(loan, self._take_back, memory, self._releases).atexit = False
        return loan

    def release(self) -> None:
        """Gives the system the spare memory now, and what is on loan when it comes back."""
        self._spare, self._releases = {}, self._releases + 1

    def _take_back(self, memory: memoryview, releases: int) -> None:
        if releases == self._releases:
            self._spare.get(len(memory), []).append(memory)

    def _free(self, size: int) -> None:
        for spare in self._spare.values():
            while spare and size > 0:
                size -= len(spare.pop())


HOST_BUFFERS = HostBuffers()
"""One for the process, so that steps and schedules do not each keep their own."""
