"""A model of where TensorFlow's allocator places tensors, and so of the gaps between them."""

from collections.abc import Hashable, Iterable

from oomguard._sizes import MIB

SMALLEST_BLOCK = 256
"""The allocator rounds each request up to a multiple of this."""

WORTH_KEEPING = 128 * MIB
"""The allocator splits a free block only if at least half of it, or this much, would remain."""

NEGLIGIBLE_SHARE = 1 / 512
"""A tensor under this share of the largest allocation is assumed to find a gap between others."""


class Pool:
    """Best fit with coalescing. Blocks are (start, size), and all from `_top` on is free.

    Args:
        scale: About the size of the largest allocation.

    Attributes:
        reach: The pool that the allocations so far have needed.
    """

    def __init__(self, scale: int) -> None:
        self._negligible = scale * NEGLIGIBLE_SHARE
        self._taken: dict[Hashable, tuple[int, int]] = {}
        self._gaps: dict[int, int] = {}
        self._top = self.reach = 0

    def allocate(self, owner: Hashable, size: int) -> None:
        if size <= self._negligible:
            return
        fitting = [(gap, start) for start, gap in self._gaps.items() if gap >= size]
        if fitting:
            gap, start = min(fitting)
            del self._gaps[start]
            if gap - size >= min(size, WORTH_KEEPING):
                self._gaps[start + size] = gap - size
            else:
                size = gap
        else:
            start, self._top = self._top, self._top + size
            # A real pool's last block is not split if little would remain, so allow for that.
            self.reach = max(self.reach, self._top + min(size, WORTH_KEEPING) // 2)
        self._taken[owner] = start, size

    def hand_over(self, owner: Hashable, heir: Hashable) -> None:
        if owner in self._taken:
            self._taken[heir] = self._taken.pop(owner)

    def free(self, owners: Iterable[Hashable]) -> None:
        for owner in filter(self._taken.__contains__, owners):
            start, size = self._taken.pop(owner)
            end = start + size + self._gaps.pop(start + size, 0)
            start = next((at for at, gap in self._gaps.items() if at + gap == start), start)
            if end == self._top:
                self._gaps.pop(start, None)
                self._top = start
            else:
                self._gaps[start] = end - start
