"""The memory of an update that runs in stages, with its slots and gradients on the host."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from oomguard._ir.program import STAGE, Node, Program, Value
from oomguard._passes.place import is_summary
from oomguard._passes.update import LARGE

# An op that calls a function, as each of Keras 2's compiled updates does, hides its temporaries.
_HIDDEN_TEMPORARIES = 2
# A slot's new value arrives before its old one is freed. From a GPU, it comes through a pool of
# pinned memory, which grows by doubling.
_HOST_COPIES = 3


class UpdateMemory(NamedTuple):
    """The most bytes that a stage takes on the device, and on the host beside the slots."""

    device: int
    host: int


def update_memory(update: Program, is_slot: Sequence[bool], rows: int) -> UpdateMemory:
    """Returns what a staged update needs. `rows` is the most that a sparse gradient has."""
    device = working = waiting = 0
    for stage, slots in _stages(update, is_slot):
        peak = _peak(stage.bodies[0], rows)
        on_host = peak if is_summary(stage) else _HOST_COPIES * sum(it.bytes(0) for it in slots)
        device, working = max(device, peak), max(working, on_host)
        waiting += sum(size for it in stage.outputs if (size := it.bytes(rows)) >= LARGE)
    return UpdateMemory(device, working + waiting)


def _stages(program: Program, is_slot: Sequence[bool]) -> Iterator[tuple[Node, list[Value]]]:
    """Yields every stage with its slots, of both sides of each branch."""
    slots = set(compress(program.inputs, is_slot))
    for node in program.nodes:
        if node.op == STAGE:
            yield node, [value for value in node.inputs if value in slots]
        else:
            for body in node.bodies:
                yield from _stages(body, [value in slots for value in node.inputs[1:]])


def _peak(body: Program, rows: int) -> int:
    """Counts a copy of everything that a stage is given, and its temporaries in their order.

    The copy of a weight stands for its new value, which may be computed beside the old.
    """
    temporaries: dict[Value, int] = {}
    peak = 0
    for node in body.nodes:
        if node.op not in ("ReadVariableOp", "Reshape"):
            temporaries.update({value: value.bytes(rows) for value in node.outputs})
        largest = max((value.bytes(rows) for value in node.inputs), default=0)
        peak = max(
            peak, sum(temporaries.values()) + _HIDDEN_TEMPORARIES * largest * bool(node.bodies)
        )
        for value in (*node.inputs, *node.outputs):
            if value.consumers[-1:] in ((), (node,)) and value not in body.outputs:
                temporaries.pop(value, None)
    return peak + sum(value.bytes(rows) for value in body.inputs)
