"""Models how much of TensorFlow's allocator a set of buffers with known lifetimes takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from oomguard._ir.program import Node, Program, Value
from oomguard._planning.pool import SMALLEST_BLOCK, WORTH_KEEPING, Pool
from oomguard._sizes import MIB

# A request that would leave too little of a block gets all of it. That pads it, on average, by:
_PADDING, _MOST_PADDING = 0.06, 8 * MIB
# A tensor mostly reuses a freed block of its own size. A workspace finds none, and is padded more.
_WORKSPACE_PADDING = 0.25
# XLA lays its buffers out in one block, with gaps, and makes copies to suit its layouts.
_XLA_GAPS = 0.2
# How many of the allocator's smallest blocks a pool is taken to have free between tensors.
_SPARE_CHUNKS = 16


@dataclass(eq=False, slots=True)
class Buffer:
    """Live from node `born` to node `freed`, inclusive. `tensor` is the first stored in it.

    One that is not `reusable` outlasts the step. A `workspace` is the same at any batch size.
    """

    size: int
    born: int
    freed: int
    tensor: Value
    reusable: bool = True
    workspace: bool = False
    readers: list[Node] = field(default_factory=list)


def usage(buffers: Iterable[Buffer], program: Program) -> list[int]:
    """Returns the bytes live as each node of `program` starts, and after the last."""
    changes = [0] * (len(program.nodes) + 2)
    for buffer in buffers:
        changes[buffer.born] += buffer.size
        changes[buffer.freed + 1] -= buffer.size
    return list(accumulate(changes[:-1]))


def allocator_peak(buffers: Sequence[Buffer], program: Program) -> int:
    """Returns the peak as the allocator counts it, with padding."""
    largest_gap = max((it.size for it in buffers if it.reusable and not it.workspace), default=0)

    def padding(buffer: Buffer) -> float:
        if not buffer.reusable:
            return 0
        if program.compiled:
            return buffer.size * _XLA_GAPS
        usual = min(buffer.size * _PADDING, _MOST_PADDING)
        if buffer.workspace:
            return max(usual, min(largest_gap - buffer.size, buffer.size * _WORKSPACE_PADDING))
        return usual

    return max(usage((replace(it, size=it.size + int(padding(it))) for it in buffers), program))


def least_pool(buffers: Sequence[Buffer], program: Program) -> int:
    """Returns the free bytes below which the allocator may give one tensor all that is left.

    Later allocations then fail. This happens if a tensor is too large for any freed block, and
    other tensors outgrow the freed blocks while it is alive.
    """
    if program.compiled:
        # XLA takes its one block after its results. See `pool_for_xla` for what may follow it.
        return allocator_peak(buffers, program)
    live = usage(buffers, program)
    highest = [0, *accumulate(live, max)]
    least = highest[-1]
    for buffer in buffers:
        size, born = buffer.size, buffer.born
        safe = live[born] + min(size, WORTH_KEEPING)
        # Skip scratch space, which others can wait for, and a loop's buffer, which is many tensors.
        is_a_loops = buffer.tensor.producer and buffer.tensor.producer.bodies
        if safe > least and buffer.reusable and buffer.readers and not is_a_loops:
            others = max(live[born : buffer.freed + 1]) - size
            if highest[born] < min(live[born], others):
                least = safe
    return least


def fragmented_pool(buffers: Sequence[Buffer]) -> int:
    """Returns the free bytes that the buffers need, with the gaps that they leave one another."""
    pool = Pool(scale=max((buffer.size for buffer in buffers), default=0))
    events = [(it.born, False, it) for it in buffers] + [(it.freed, True, it) for it in buffers]
    for _, is_freed, buffer in sorted(events, key=lambda event: event[:2]):
        if is_freed:
            pool.free([buffer])
        else:
            pool.allocate(buffer, buffer.size)
    return pool.reach


def pool_for_xla(peak: int, copies: Sequence[int], *, cautious: bool = False) -> int:
    """Returns the free bytes that an XLA call needs, if it writes shared variables of these sizes.

    XLA copies those only after it has taken its block, which the allocator may have made of all
    that was free. A few scalars, such as metrics, find holes. BatchNorm's statistics do not.
    A `cautious` figure counts on no holes.
    """
    chunks = sum(-(-size // SMALLEST_BLOCK) for size in copies)
    return peak + min(peak, WORTH_KEEPING) if cautious or chunks > _SPARE_CHUNKS else peak
