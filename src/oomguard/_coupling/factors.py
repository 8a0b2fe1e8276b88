"""The terms in which `rules` describes an operation, and the splits that follow from them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

from oomguard._coupling.shapes import Shapes
from oomguard._ir.layout import Layout, Rows, Size, Split, Total
from oomguard._ir.program import Node, Value
from oomguard._types import Shape

Labels: TypeAlias = Sequence[Hashable]
"""A label for each axis, as in `einsum`. An unlabelled axis, or one labelled None, stays whole."""


class Counts(tuple[Hashable, ...]):
    """The labels of the axes whose lengths a shape operand holds."""


class UnknownError(Exception):
    """A rule needs a shape or a value that is not known before the step runs."""


@dataclass
class Factor:
    """Axes along which an operation can run on a part of its operands, for a part of its results.

    A matrix product has three: its rows, its columns, and the inner axis, which gives partial sums.

    Operands and results are numbered together, as slots.

    Attributes:
        axes: The axis of each slot that takes part.
        counts: For each shape operand, the entries that count those rows.
        total: How the results not in `axes` combine. With None, each micro-batch has them whole.
        spans: For each slot, a number proportional to its `Rows.blocks`; by default, axis length.
        offset: Where a slice starts, which must be where a block does.
        indices: A slot of indices, and the slot whose rows they point into.
        selection: The mask that those indices come from, if any.
    """

    axes: dict[int, int]
    counts: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    total: Total | None = None
    spans: dict[int, Fraction] = field(default_factory=dict)
    offset: int = 0
    indices: tuple[int, int] | None = None
    selection: Value | None = None
    squeezed: tuple[int, ...] = ()


class Call:
    """One operation, as its rule sees it."""

    def __init__(self, node: Node, shapes: Shapes) -> None:
        self.node, self.shapes = node, shapes
        self.tensors, self.result = node.inputs + node.outputs, len(node.inputs)

    def shape(self, slot: int) -> Shape:
        if (shape := self.shapes.of(self.tensors[slot])) is None:
            raise UnknownError
        return shape

    def axes(self, slot: int) -> list[int]:
        """Returns a label for each axis: its own number."""
        tensor = self.tensors[slot]
        known = self.shapes.of(tensor)
        if (shape := tensor.traced_shape if known is None else known) is None:
            raise UnknownError
        return list(range(len(shape)))

    def constant(self, slot: int) -> list[int]:
        if (value := self.shapes.value(self.tensors[slot])) is None:
            raise UnknownError
        return value.ravel().tolist()

    def named_axes(self, slot: int, of: int = 0) -> list[int]:
        return [self.axes(of)[axis] for axis in self.constant(slot)]

    def factors(
        self, operands: Sequence[Labels], results: Sequence[Labels], total: Total | None = None
    ) -> Iterator[Factor]:
        """Yields a factor for each label. Results that lack it combine by `total`."""
        slots = dict(enumerate(operands)) | dict(enumerate(results, self.result))
        for label in dict.fromkeys(label for labels in slots.values() for label in labels):
            axes, counts = {}, {}
            for slot, labels in slots.items():
                if label is not None and label in labels:
                    axis = labels.index(label)
                    if isinstance(labels, Counts):
                        counts[slot] = (axis,)
                    elif slot >= self.result or not self._is_broadcast(slot, axis):
                        axes[slot] = axis
            if axes:
                yield Factor(axes, counts, total)

    def split(self, factor: Factor, slot: int, given: Rows) -> Split | None:
        """Returns the split in which `slot` has the `given` rows, if `factor` allows one."""
        if factor.axes.get(slot) != given.axis:
            return None
        partial = (it for it in range(self.result, len(self.tensors)) if it not in factor.axes)
        if factor.total is Total.SUM and any(self.tensors[it].dtype == "bool" for it in partial):
            return None
        lengths = {it: int(self.shape(it)[axis]) for it, axis in factor.axes.items()}
        spans = factor.spans or lengths
        if (
            not (all(lengths.values()) and spans[slot])
            or factor.offset * given.blocks % spans[slot]
        ):
            return None
        layouts: list[Layout] = [*[None] * self.result, *[factor.total] * len(self.node.outputs)]
        selection_of = {}
        for it, axis in factor.axes.items():
            blocks, remainder = divmod(spans[it] * given.blocks, spans[slot])
            rows = Rows(axis, int(blocks), given.selection)
            if factor.indices:
                indices, table = factor.indices
                into = (self.tensors[table], factor.axes[table]) if it == indices else None
                rows, remainder = Rows(axis, 1, None if it == table else factor.selection, into), 0
            if remainder or not self._divides(it, rows):
                return None
            layouts[it], selection_of[it] = rows, rows.selection
        if not factor.indices and given.indexes:
            return None
        if factor.indices and (given.blocks, given.selection) != (1, selection_of[slot]):
            return None
        counted = None if factor.indices else given.selection
        sizes = tuple(Size(it, entries, counted) for it, entries in factor.counts.items())
        operands, results = tuple(layouts[: self.result]), tuple(layouts[self.result :])
        return Split(operands, results, sizes, squeezed=factor.squeezed)

    def _is_broadcast(self, slot: int, axis: int) -> bool:
        shape = self.shapes.of(self.tensors[slot])
        return shape is not None and shape[axis] == 1

    def _divides(self, slot: int, rows: Rows) -> bool:
        """Whether each sample has equally many rows, or each selected element has."""
        samples, length = self.shapes.samples, self.shape(slot)[rows.axis]
        masks = self.shapes.masks(self.tensors[slot])
        if rows.selection is None:
            return not masks and length % (rows.blocks * samples) == 0
        mask = masks.pop(rows.axis, None)
        is_selected = mask and mask.tensor is rows.selection and mask.elements % samples == 0
        return bool(is_selected) and rows.blocks == 1 and not masks
