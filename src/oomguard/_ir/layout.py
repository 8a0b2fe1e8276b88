"""How a tensor of the whole batch relates to the same tensor in each micro-batch."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

from oomguard._ir.program import Node, Program, Value
from oomguard._types import Shape


class Trim(NamedTuple):
    """The rows that a slice has dropped from one end of the split axis, as `x[:, :-1]` does."""

    rows: int
    from_start: bool


Subset: TypeAlias = Value | Trim | None
"""Which rows of the split axis a tensor has: those that a mask selects, all but a few, or all."""


class Rows(NamedTuple):
    """Each micro-batch has its samples' part of the tensor, along `axis`.

    Attributes:
        axis: For a list or an optional, an axis of its elements.
        blocks: How often the axis runs through the batch: twice, if two views were concatenated.
        selection: The mask that chose the rows, if the data decides how many each sample has.
        indexes: For indices, the tensor and the axis that they point into. A micro-batch counts
            them from its own first row.
        trim: The rows that it lacks.
    """

    axis: int
    blocks: int = 1
    selection: Value | None = None
    indexes: tuple[Value, int] | None = None
    trim: Trim | None = None

    @property
    def subset(self) -> Subset:
        return self.selection or self.trim


class Total(Enum):
    """The reduction that combines the micro-batches' partial results into the batch's."""

    SUM = "Sum"
    PRODUCT = "Prod"
    MAX = "Max"
    MIN = "Min"
    ALL = "All"
    ANY = "Any"


Layout: TypeAlias = Rows | Total | None
"""None stands for the whole tensor, the same in every micro-batch."""


class Size(NamedTuple):
    """The `entries` of a shape that count rows. `slot` numbers the operands, then the results.

    Shapes keep the whole batch's values, so that a mean divides by the right number. They are
    scaled to the micro-batch only where an operation makes a tensor from one.
    """

    slot: int
    entries: tuple[int, ...]
    subset: Subset = None


@dataclass(frozen=True)
class Split:
    """How one operation runs on a micro-batch.

    Attributes:
        operands: The layout in which it reads each one. `results` has those that it makes.
        sizes: The shapes among those that must be scaled between the batch and a micro-batch.
        squeezed: The axes that a `Squeeze` drops, so that it keeps a batch axis of length 1.
        lookup: The operand whose indices point into the rows of all chunks.
    """

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    sizes: tuple[Size, ...] = ()
    bodies: tuple["Body", ...] = ()
    squeezed: tuple[int, ...] = ()
    lookup: int | None = None

    @property
    def subset(self) -> Subset:
        rows = (it for it in self.operands + self.results if isinstance(it, Rows))
        return next((it.subset for it in rows if it.subset), None)

    @property
    def selection(self) -> Value | None:
        return self.subset if isinstance(self.subset, Value) else None


class Body(NamedTuple):
    """A loop's condition or body, or a branch, that contains no reduction over the batch."""

    program: Program
    arguments: tuple[Layout, ...]
    splits: dict[Node, Split]


class Need(NamedTuple):
    """A tensor, in the layout in which it is used."""

    tensor: Value
    layout: Layout = None


@dataclass
class Section:
    """A stage, which runs once on the whole batch, or a pass, which runs on each micro-batch.

    Attributes:
        nodes: What it runs, in order, each with its split if it has one.
        arguments: What it takes from the batch and from earlier sections.
        results: What it leaves for later ones, in the layouts in which it makes them.
        sums: The shapes of the results that are added up in place, as gradients are.
    """

    is_pass: bool
    nodes: dict[Node, Split | None]
    arguments: list[Need]
    results: list[Need]
    sums: dict[Need, Shape]


class Stream(NamedTuple):
    """How a kind of random draw lays its numbers out, on one device, with or without XLA.

    Attributes:
        stride: How far a group of four elements advances the counter.
        pairs_by_shape: Whether it makes pairs along the first axis of even length, as XLA's
            Box-Muller transform does. A part must then have the shape and parity of the whole.
    """

    stride: int
    pairs_by_shape: bool


class Chunks(NamedTuple):
    """How a `Loop` cuts its operands and joins its results.

    The loop reads where each chunk's samples start, a seed, its masks, the length of what each
    of its indices points into, and then its body's operands.

    Attributes:
        masks: Those that select the rows of some operand, as `Rows.selection` names them.
        indexing: For the position of each operand that holds indices, the node that uses it.
        sums: For the position of each result that adds up in place, as gradients do, its shape.
        trims: Those of any tensor in its body.
    """

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    masks: tuple[Value, ...]
    indexing: dict[int, Node]
    sums: dict[int, Shape]
    trims: tuple[Trim, ...] = ()

    @property
    def subsets(self) -> list[Subset]:
        """What each row of the body's table of sizes counts."""
        return [None, *self.masks, *self.trims]
