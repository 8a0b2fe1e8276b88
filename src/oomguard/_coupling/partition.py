"""The result of the analysis: how a step runs on micro-batches of one shape of batch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from oomguard._coupling import batch_reductions
from oomguard._coupling.memory import WholeBatchMemory
from oomguard._coupling.phases import phases_of
from oomguard._coupling.placement import Placement
from oomguard._coupling.shapes import Shapes
from oomguard._ir.layout import Phase, Rows
from oomguard._ir.program import Node, Program, Value
from oomguard._ops.rules import rule_of
from oomguard._types import Array, Shape


@dataclass(frozen=True)
class Partition:
    """Running these phases in order gives the whole batch's result, for any micro-batch size.

    Attributes:
        sizes: The tensors computed from shapes alone, and their values. One that counts masked rows
            also has their `Rows`, and its value assumes that the mask selects everything.
        shapes: The shapes of what passes between phases, of what was guessed, and of the tables
            that samples index.
        tables: Those tables, each with the axis that is indexed.
        model_passes: How often the most repeated part of the model runs on each micro-batch.
        held_bytes: The most that is kept for the whole batch while a pass runs, gradients aside.
        stage_bytes: The most that a stage holds at once, which no smaller micro-batch lowers.
        batch_reduction: The first operation in the model or the loss that needs the whole batch.
        outer_product: An operation that pairs each prediction with every sample's label.
        guessed: The nodes that are assumed to return a row for each sample. Each batch checks that.
        split_draws: The random operations that run on micro-batches.
    """

    phases: list[Phase]
    sizes: Mapping[Value, tuple[Array, Rows | None]]
    shapes: Mapping[Value, tuple[int | None, ...]]
    tables: Sequence[tuple[Value, int]]
    model_passes: int
    held_bytes: int
    stage_bytes: int
    batch_reduction: Node | None
    outer_product: Node | None
    guessed: Collection[Node]
    split_draws: Mapping[Node, Rows]

    @cached_property
    def longest_pass(self) -> int:
        """The index of the phase that has the gradients, if the step has any."""
        passes = (
            index for index, phase in enumerate(self.phases) if phase.is_pass and phase.results
        )
        return max(passes, key=lambda index: len(self.phases[index].nodes))


def partition(
    program: Program,
    inputs: Sequence[Shape],
    samples: int,
    *,
    distrusted: Collection[Node] = (),
    on_host: Collection[Value] = (),
) -> Partition:
    """Analyses a step for a batch of `samples`, whose tensors have the shapes `inputs`.

    Args:
        distrusted: The nodes about which an assumption has proved wrong.
        on_host: The tensors that are joined in host memory.
    """
    shapes = Shapes.infer(program, inputs, samples, distrusted)
    placement = Placement(shapes)
    phases = phases_of(placement)
    memory = WholeBatchMemory(shapes, phases, on_host)

    passes = [phase.nodes for phase in phases if phase.is_pass]
    model = placement.learned.intersection(placement.splits)
    operands = (layout for split in placement.splits.values() for layout in split.operands)
    tables = list(
        dict.fromkeys(it.indexes for it in operands if isinstance(it, Rows) and it.indexes)
    )
    guessed = [it for node in shapes.guessed for it in node.outputs]
    used = {need.tensor for phase in phases for need in phase.arguments}.union(program.outputs)
    return Partition(
        phases,
        sizes={
            tensor: (cast(Array, shapes.at_most(tensor).value), rows)
            for tensor, rows in placement.sizes.items()
            if tensor in used
        },
        shapes={it: shapes.at_most(it).shape or () for it in (*dict(tables), *guessed, *used)},
        tables=tables,
        model_passes=max(
            (sum(node in nodes for nodes in passes) for node in model), default=min(len(passes), 1)
        ),
        held_bytes=memory.during_passes(),
        stage_bytes=memory.during_stages(),
        batch_reduction=batch_reductions.first_batch_reduction(placement),
        outer_product=batch_reductions.outer_product(placement),
        guessed=shapes.guessed,
        split_draws={
            node: rows
            for node, split in placement.splits.items()
            if rule_of(node).draws and isinstance(rows := split.results[0], Rows)
        },
    )
