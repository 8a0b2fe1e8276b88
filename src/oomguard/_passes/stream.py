"""Rewriting a step so that it reads some of its variables where they lie, on the host."""

from collections.abc import Collection, Sequence

from oomguard._ir.program import Builder, Node, Program, Space, Value, rewrite
from oomguard._ops.added import HOST_LOOKUP, HOST_READ


def can_stream(handle: Value) -> bool:
    """Whether its program only reads the variable, and does so outside any loop or call."""
    return all(
        it.op in ("ReadVariableOp", "VariableShape") or _looks_up(it) for it in handle.consumers
    )


def stream(program: Program, places: Collection[int]) -> Program:
    """Returns `program` with the variables at these `places` among its inputs on the host.

    Their values are on the host too, and lookups gather their rows there. `split_regions` then
    brings any other reader a copy or slices.
    """
    reads: dict[Value, Value] = {}

    def add(new: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        reads_it = node.op in ("Identity", "ReadVariableOp")
        if not (operands and operands[0].space is Space.HOST and (reads_it or _looks_up(node))):
            return new.copy(node, operands).outputs
        if (held := operands[0].held) and operands[0] not in reads:
            (reads[operands[0]],) = new.add(HOST_READ, operands[:1], held.fresh(Space.HOST)).outputs
        table = reads.get(operands[0], operands[0])
        if reads_it:
            return [table]
        lookup = [table, operands[1]]
        return new.add(HOST_LOOKUP, lookup, *node.outputs, name=node.name, pure=True).outputs

    spaces = (Space.HOST if place in places else None for place in range(len(program.inputs)))
    return rewrite(program, add, list(map(Value.fresh, program.inputs, spaces)))


def _looks_up(node: Node) -> bool:
    """Whether it gathers rows of its first operand."""
    if node.op not in ("GatherV2", "ResourceGather") or node.attributes["batch_dims"]:
        return False
    axis = node.inputs[2].producer if node.op == "GatherV2" else None
    return node.op == "ResourceGather" or bool(axis and axis.attributes.get("value") == 0)
