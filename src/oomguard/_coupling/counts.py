"""Shape inference for sizes that depend on the data, as after `tf.where`.

Every known length is either a constant or a `Count`: a multiple of what one mask selects. An
operation's results keep that form only where it can be proved, and are otherwise unknown.

The proof goes one operation at a time. Its shape function is run with every mask full, and again
with each mask's count doubled. Two points decide a function that is linear in each count. For any
other, a length is constant only if TensorFlow infers it with the counts left open.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from oomguard._ir.program import Node, Value
from oomguard._ops.facts import UNKNOWN, Fact
from oomguard._ops.rule import Lengths
from oomguard._ops.rules import rule_of


class Mask(NamedTuple):
    tensor: Value
    elements: int


class Count(int):
    """A length in proportion to what `mask` selects. Its value is that for a full mask."""

    mask: Mask

    def __new__(cls, length: int, mask: Mask) -> "Count":
        count = super().__new__(cls, length)
        count.mask = mask
        return count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Count) and (int(self), self.mask) == (int(other), other.mask)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((int(self), self.mask))


def counts_in(fact: Fact) -> Iterator[Count]:
    """Yields the counts in a fact's shape, in its value, and in what it holds."""
    entries = fact.value.flat if _has_counted_value(fact) else ()  # type: ignore[union-attr]
    yield from (it for it in (*(fact.shape or ()), *entries, fact.length) if isinstance(it, Count))
    if fact.element:
        yield from counts_in(fact.element)


def with_full_masks(fact: Fact) -> Fact:
    """Returns `fact` in plain numbers."""
    return _substituted(fact, int)


def infer_with_counts(
    node: Node, given: Sequence[Fact], infer: Callable[[Node, list[Fact]], list[Fact]]
) -> list[Fact]:
    """Returns the facts of `node`'s results. `infer` does that for plain numbers."""
    masks = dict.fromkeys(count.mask for fact in given for count in counts_in(fact))
    if not masks:
        return infer(node, list(given))
    if node.op == "BroadcastGradientArgs" and not _broadcast_is_certain(*given):
        return [UNKNOWN] * len(node.outputs)
    is_linear = _is_linear(node, given)
    if not is_linear:
        given = [it._replace(value=None) if _has_counted_value(it) else it for it in given]

    def results(length: Callable[[Count], int | None]) -> list[Fact]:
        return infer(node, [_substituted(fact, length) for fact in given])

    def doubling(mask: Mask) -> list[Fact]:
        return results(lambda count: int(count) * (2 if count.mask == mask else 1))

    full, doubled = results(int), {mask: doubling(mask) for mask in masks}
    proved = [None] * len(full) if is_linear else results(lambda _: None)
    return [
        _generalised(fact, {mask: facts[index] for mask, facts in doubled.items()}, proved[index])
        for index, fact in enumerate(full)
    ]


def _is_linear(node: Node, given: Sequence[Fact]) -> bool:
    if node.op == "Slice" and given[0].value is None:
        return True
    lengths = rule_of(node).lengths
    picks = lengths is Lengths.PICKED and _has_counted_value(given[0])
    has_plain_indices = not any(any(counts_in(it)) for it in given[1:])
    return lengths is Lengths.POLYNOMIAL or (picks and has_plain_indices)


def _broadcast_is_certain(first: Fact, second: Fact) -> bool:
    """Whether the same axes broadcast for any count, though a count may turn out to be 1."""
    if first.value is None or second.value is None:
        return False
    pairs = zip_longest(first.value.tolist()[::-1], second.value.tolist()[::-1], fillvalue=1)
    return all(a == b or 1 in (a, b) for a, b in pairs)


def _has_counted_value(fact: Fact) -> bool:
    return fact.value is not None and fact.value.dtype == object


def _substituted(fact: Fact, length: Callable[[Count], int | None]) -> Fact:
    """Returns `fact` with each `Count` in it replaced by its `length`."""

    def plain(entry: int | None) -> int | None:
        return length(entry) if isinstance(entry, Count) else entry

    if not any(counts_in(fact)):
        return fact
    value = fact.value
    if value is not None and _has_counted_value(fact):
        value = np.reshape([plain(entry) for entry in value.flat], value.shape)
    element = fact.element and _substituted(fact.element, length)
    return Fact(fact.shape and tuple(map(plain, fact.shape)), value, element, plain(fact.length))


def _generalised(full: Fact, doubled: Mapping[Mask, Fact], proved: Fact | None) -> Fact:
    """Returns what holds for every count. `proved` is None if the operation is linear."""
    trials = [full, *doubled.values()]

    def entry(numbers: Sequence[int | None]) -> int | None:
        first, *others = numbers
        changed = [(mask, it) for mask, it in zip(doubled, others, strict=True) if it != first]
        if not changed:
            return first if proved is None else None
        (mask, number), *more = changed
        is_multiple = first and not more and number == 2 * first and first % mask.elements == 0
        return Count(first, mask) if first and is_multiple else None

    shapes = [it.shape for it in (*trials, proved or full)]
    if None in shapes or len({len(shape or ()) for shape in shapes}) > 1:
        return UNKNOWN if proved is None else Fact(proved.shape)
    shape = tuple(
        constant if proved and constant is not None else entry(lengths)
        for *lengths, constant in zip(*shapes, strict=True)
    )
    if proved:
        return Fact(shape)

    value, element = None, full.element
    values = [it.value for it in trials if it.value is not None and it.value.dtype.kind == "i"]
    if len(values) == len(trials) and shape == full.shape:
        entries = list(map(entry, zip(*(it.ravel().tolist() for it in values), strict=True)))
        if any(isinstance(it, Count) for it in entries) and None not in entries:
            value = np.array(entries, object).reshape(values[0].shape)
        elif None not in entries:
            value = values[0]
    if element and element.shape is not None:
        held = {mask: fact.element or UNKNOWN for mask, fact in doubled.items()}
        element = _generalised(element, held, None)
    return Fact(shape, value, element, entry([it.length for it in trials]))
