"""Cutting a program into stages, each of which runs as one function."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from oomguard._ir.program import STAGE, Node, Program, Value


class Group(NamedTuple):
    """Consecutive nodes that make one stage, and whether XLA compiles it."""

    nodes: Sequence[Node]
    compiled: bool = False


def stage(program: Program, groups: Sequence[Group]) -> Program:
    """Returns `program` with a `Stage` in place of each group. Other nodes stay between them."""
    group_of = {node: group for group in groups for node in group.nodes}
    values = {value: value.fresh() for value in program.inputs}
    returned, nodes = set(program.outputs), []
    for node in program.nodes:
        if (group := group_of.get(node)) is None:
            nodes.append(node.on([values[value] for value in node.inputs]))
            values.update(zip(node.outputs, nodes[-1].outputs, strict=True))
        elif node is group.nodes[0]:
            operands, results = _boundary(group.nodes, returned)
            body = _outlined(group, operands, results)
            nodes.append(stage_node(body, [values[value] for value in operands]))
            values.update(zip(results, nodes[-1].outputs, strict=True))
    inputs, outputs = (
        tuple(map(values.__getitem__, it)) for it in (program.inputs, program.outputs)
    )
    return Program(tuple(nodes), inputs, outputs)


def stage_node(body: Program, operands: Sequence[Value]) -> Node:
    results = tuple(value.fresh() for value in body.outputs)
    return Node("stage", STAGE, tuple(operands), results, bodies=(body,))


def _boundary(
    nodes: Sequence[Node], returned: Collection[Value]
) -> tuple[list[Value], list[Value]]:
    """Returns the values that `nodes` read from outside, and those of theirs that outlast them."""
    inside = set(nodes)
    operands = (value for node in nodes for value in node.inputs if value.producer not in inside)
    made = (value for node in nodes for value in node.outputs)
    results = [it for it in made if it in returned or not inside.issuperset(it.consumers)]
    return list(dict.fromkeys(operands)), results


def _outlined(group: Group, operands: Sequence[Value], results: Sequence[Value]) -> Program:
    values = {value: value.fresh() for value in operands}
    parameters, copies = tuple(values.values()), dict[Node, Node]()
    for node in group.nodes:
        after = [copies[earlier] for earlier in node.after if earlier in copies]
        copies[node] = node.on([values[value] for value in node.inputs], after)
        values.update(zip(node.outputs, copies[node].outputs, strict=True))
    outputs = tuple(values[value] for value in results)
    return Program(tuple(copies.values()), parameters, outputs, group.compiled)
