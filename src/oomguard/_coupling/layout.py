"""How a tensor of the whole batch relates to the same tensor in each micro-batch."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from oomguard._ir.program import Node, Program, Value


class Rows(NamedTuple):
    """Each micro-batch has its samples' part of the tensor, along `axis`.

    Attributes:
        axis: For a list or an optional, an axis of its elements.
        blocks: How often the axis runs through the batch: twice, if two views were concatenated.
        selection: The mask that chose the rows, if the data decides how many each sample has.
        indexes: For indices, the tensor and the axis that they point into. A micro-batch counts
            them from its own first row.
    """

    axis: int
    blocks: int = 1
    selection: Value | None = None
    indexes: tuple[Value, int] | None = None


class Share(NamedTuple):
    """A micro-batch has `size` of the batch's `total` rows, from `start`. Each may be traced."""

    start: Any
    size: Any
    total: Any


class Total(Enum):
    """Each micro-batch has a partial result, and this reduction combines them."""

    SUM = "Sum"
    PRODUCT = "Prod"
    MAX = "Max"
    MIN = "Min"
    ALL = "All"
    ANY = "Any"


Layout: TypeAlias = Rows | Total | None
"""None stands for the whole tensor, the same in every micro-batch."""


class Size(NamedTuple):
    """Some `entries` of a shape that count `rows`. `slot` numbers the operands, then the results.

    Shapes keep the whole batch's values, so that a mean divides by the right number. They are
    scaled to the micro-batch only where an operation makes a tensor from one.
    """

    slot: int
    entries: tuple[int, ...]
    selection: Value | None = None


@dataclass(frozen=True)
class Split:
    """How one operation runs on a micro-batch.

    Attributes:
        squeezed: The axes that a `Squeeze` drops, so that it keeps a batch axis of length 1.
    """

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    sizes: tuple[Size, ...] = ()
    bodies: tuple["Body", ...] = ()
    squeezed: tuple[int, ...] = ()

    @property
    def selection(self) -> Value | None:
        rows = (it for it in self.operands + self.results if isinstance(it, Rows))
        return next((it.selection for it in rows if it.selection), None)


class Body(NamedTuple):
    """A loop's condition or body, or a branch, in which no samples meet."""

    program: Program
    arguments: tuple[Layout, ...]
    splits: dict[Node, Split]
