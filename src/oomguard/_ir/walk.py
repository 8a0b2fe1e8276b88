"""Following the edges of any graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

_Vertex = TypeVar("_Vertex")


def reach(
    starts: Iterable[_Vertex], neighbours: Callable[[_Vertex], Iterable[_Vertex]]
) -> set[_Vertex]:
    """Returns `starts` and everything that is reached by following `neighbours` from them."""
    found: set[_Vertex] = set()
    pending = list(starts)
    while pending:
        if (vertex := pending.pop()) not in found:
            found.add(vertex)
            pending += neighbours(vertex)
    return found


def each_after_its_needs(
    ends: Iterable[_Vertex], needs: Callable[[_Vertex], Sequence[_Vertex]]
) -> list[_Vertex]:
    """Sorts topologically: `ends` keep their order, and each dependency comes as late as it can."""
    pending = [(end, False) for end in ends][::-1]
    ordered, seen = [], set()
    while pending:
        vertex, is_ready = pending.pop()
        if is_ready:
            ordered.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            pending += [(vertex, True), *((need, False) for need in reversed(needs(vertex)))]
    return ordered
