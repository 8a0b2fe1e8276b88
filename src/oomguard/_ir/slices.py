"""Decoding the masks of a `StridedSlice`, or of its gradient."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple


class SlicedAxis(NamedTuple):
    """One axis of the operand, of the result, or of both.

    Attributes:
        entry: Its place in `begin`, `end` and `strides`; None if it is taken whole.
        source: Its place in the operand; None if the slice adds it.
        target: Its place in the result; None if the slice picks one element and drops it.
        has_begin: Whether its entry of `begin` counts. `has_end` is the same for `end`.
    """

    entry: int | None
    source: int | None
    target: int | None
    has_begin: bool
    has_end: bool


def sliced_axes(masks: Mapping[str, Any], entries: int, rank: int) -> Iterator[SlicedAxis]:
    """Yields each axis in order, for a slice with so many `entries` of an operand of `rank`."""

    def has(kind: str, entry: int | None) -> bool:
        return entry is not None and bool(masks[f"{kind}_mask"] >> entry & 1)

    named: list[int | None] = [it for it in range(entries) if not has("ellipsis", it)]
    gap = next((it for it in range(entries) if has("ellipsis", it)), entries)
    named[gap:gap] = [None] * (rank - sum(not has("new_axis", it) for it in named))
    sources, targets = count(), count()
    for entry in named:
        is_new = has("new_axis", entry)
        source = None if is_new else next(sources)
        target = None if has("shrink_axis", entry) and not is_new else next(targets)
        yield SlicedAxis(entry, source, target, not has("begin", entry), not has("end", entry))
