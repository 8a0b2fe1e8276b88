"""Rewriting a step so that it reads some of its variables where they lie, on the host."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from oomguard._ir.program import Builder, Node, Program, Space, Value, rewrite
from oomguard._ops.added import HOST_LOOKUP, HOST_READ


def can_stream(handle: Value) -> bool:
    """Whether its program only reads the variable, and does so outside any loop or call."""
    return all(
        it.op in ("ReadVariableOp", "VariableShape") or _looks_up(it) for it in handle.consumers
    )


def stream(program: Program, places: Collection[int], *, beside_a_gpu: bool) -> Program:
    """Returns `program` with the variables at these `places` among its inputs on the host.

    Their values are on the host too, and lookups gather their rows there. `split_regions` then
    brings any other reader a copy or slices.
    """
    reads: dict[Value, Value] = {}
    # An index out of range must do what it would on the device.
    outside = {"clips": program.compiled, "gives_zeros": beside_a_gpu}

    def read(new: Builder, operand: Value) -> Value:
        if operand.held and operand not in reads:
            (reads[operand],) = new.add(
                HOST_READ, [operand], operand.held.fresh(Space.HOST)
            ).outputs
        return reads.get(operand, operand)

    def add(new: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        first = operands[0] if operands else None
        # Mixed precision casts a table before the lookup. Only its rows need that.
        cast = first.producer if first and _looks_up(node) else None
        cast = cast if cast and cast.op == "Cast" else None
        table = cast.inputs[0] if cast else first
        if table and table.space is Space.HOST and node.op in ("Identity", "ReadVariableOp"):
            return [read(new, table)]
        if not (table and table.space is Space.HOST and _looks_up(node)):
            return new.copy(node, operands).outputs
        table, (result,) = read(new, table), node.outputs
        fields = {"name": node.name, "pure": True, "attributes": outside}
        rows = new.add(
            HOST_LOOKUP, [table, operands[1]], replace(result, dtype=table.dtype), **fields
        )
        return (
            new.copy(cast, rows.outputs, outputs=(result.fresh(),)).outputs
            if cast
            else rows.outputs
        )

    spaces = (Space.HOST if place in places else None for place in range(len(program.inputs)))
    return rewrite(program, add, list(map(Value.fresh, program.inputs, spaces)))


def _looks_up(node: Node) -> bool:
    """Whether it gathers rows of its first operand."""
    if node.op not in ("GatherV2", "ResourceGather") or node.attributes["batch_dims"]:
        return False
    axis = node.inputs[2].producer if node.op == "GatherV2" else None
    return node.op == "ResourceGather" or bool(axis and axis.attributes.get("value") == 0)
