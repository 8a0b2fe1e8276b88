"""How large a pool TensorFlow's allocator needs for a schedule, gaps included.

A schedule frees and allocates tensors of many sizes, around others that stay. That scatters the
free memory, by anything from a twentieth to two fifths of the peak, so it is worth simulating.
"""

from collections.abc import Hashable, Iterable, Sequence

from oomguard._planning.recompute.dataflow import Dataflow, Operation
from oomguard._planning.recompute.schedule import Stage
from oomguard._sizes import MIB

WORTH_KEEPING = 128 * MIB
"""The allocator splits a free block only if at least half of it, or this much, would remain."""

# Smaller tensors find a place in the gaps that others leave.
_NEGLIGIBLE_SHARE = 1 / 512
_SCRATCH = "scratch"


def pool_needed(flow: Dataflow, stages: Sequence[Stage]) -> int:
    """Returns the high-water mark of the schedule's allocations in an unbounded pool."""
    pool = _Pool(negligible=int(flow.bottleneck.size * _NEGLIGIBLE_SHARE))
    by_number = {op.number: op for op in flow.operations}
    for stage in stages:
        for tensor in stage.fetched:
            pool.allocate(tensor, flow.sizes[tensor])
        if stage.compiled:
            pool.allocate(_SCRATCH, stage.block)
            for tensor in stage.outputs:
                pool.allocate(tensor, flow.sizes[tensor])
        else:
            _run(flow, [by_number[number] for number in stage.operations], stage, pool)
        pool.free([_SCRATCH, *stage.dropped, *stage.offloaded])
    return pool.reach


def _run(flow: Dataflow, operations: list[Operation], stage: Stage, pool: "_Pool") -> None:
    last_user = {tensor: op for op in operations for tensor in (*op.inputs, *op.outputs)}
    outlasting = {*stage.inputs, *stage.outputs}
    for op in operations:
        ended = [t for t in (*op.inputs, *op.outputs) if last_user[t] is op and t not in outlasting]
        for tensor in op.outputs:
            size = flow.sizes[tensor]
            spare = [t for t in ended if op.in_place and t in op.inputs and flow.sizes[t] == size]
            if not (spare and pool.hand_over(spare[0], tensor)):
                pool.allocate(tensor, size)
        pool.allocate(_SCRATCH, op.scratch)
        pool.free([_SCRATCH, *ended])


class _Pool:
    """Best fit with coalescing. Blocks are (start, size), and all from `_top` on is free."""

    def __init__(self, negligible: int) -> None:
        self._negligible = negligible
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

    def hand_over(self, owner: Hashable, heir: Hashable) -> bool:
        if owner in self._taken:
            self._taken[heir] = self._taken.pop(owner)
        return heir in self._taken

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
