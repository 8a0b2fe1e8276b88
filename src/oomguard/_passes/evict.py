"""Rewriting a step by a schedule, which drops activations or keeps them on the host for a while."""

from collections.abc import Iterator, Mapping

from oomguard._ir.program import Node, Program, Space, Value, move
from oomguard._passes.stage import Group, stage
from oomguard._planning.recompute.schedule import Schedule


def evict(program: Program, schedule: Schedule) -> Program:
    """Returns `program` in the schedule's stages, with its repeated nodes and its moves.

    The schedule numbers the nodes, and their results, in the order in which they were traced.
    """
    numbered = [value for node in program.traced for value in node.outputs]
    arguments = {value: value.fresh() for value in program.inputs}
    latest: dict[Value, Value] = {}  # Each value's present copy, on the device or on the host.
    nodes: list[Node] = []
    groups = []

    def send(numbers: tuple[int, ...], space: Space) -> None:
        for value in (numbered[number] for number in numbers):
            nodes.append(move(latest[value], space))
            (latest[value],) = nodes[-1].outputs

    for planned in schedule.stages:
        send(planned.fetched, Space.DEVICE)
        values = arguments | {numbered[it]: latest[numbered[it]] for it in planned.inputs}
        first, previous = len(nodes), list[Node]()
        for node in (program.traced[number] for number in planned.operations):
            for free in _free_nodes_for(node, values):
                nodes.append(_copy(free, values, []))
            # In order, or TensorFlow would start all that it can, and need more than was planned.
            previous = [_copy(node, values, previous)]
            nodes += previous
        groups.append(Group(nodes[first:], planned.compiled))
        latest.update((numbered[it], values[numbered[it]]) for it in planned.outputs)
        send(planned.offloaded, Space.HOST)
    latest |= arguments
    outputs = tuple(latest[value] for value in program.outputs)
    return stage(Program(tuple(nodes), tuple(arguments.values()), outputs), groups)


def _free_nodes_for(node: Node, known: Mapping[Value, Value]) -> Iterator[Node]:
    """Yields the constants and reshapes that `node` needs, of which each stage runs its own copy.

    The caller adds the results of each to `known` before it asks for the next.
    """
    pending = [node]
    while pending:
        missing = next((value for value in pending[-1].inputs if value not in known), None)
        if missing and missing.producer:
            pending.append(missing.producer)
        elif (ready := pending.pop()) is not node:
            yield ready


def _copy(node: Node, values: dict[Value, Value], after: list[Node]) -> Node:
    copy = node.on([values[value] for value in node.inputs], after)
    values.update(zip(node.outputs, copy.outputs, strict=True))
    return copy
