"""Sizes TF1 while loops: cycles in the graph that save tensors in stacks and TensorArrays."""

from collections.abc import Iterator, Mapping

from oomguard._ir.program import Node, Value
from oomguard._ops.facts import UNKNOWN, Fact, of_value
from oomguard._ops.rule import Storage
from oomguard._ops.rules import rule_of

# The operations that store a tensor, each with the index of the input that it stores.
WRITES = {"StackPushV2": 1, "TensorArrayWriteV3": 2, "TensorArrayScatterV3": 2}


def store_behind(handle: Value) -> Value:
    """The stack or array that `handle` names. An array's gradient shares its shapes."""
    while (node := handle.producer) and (_passes_on(node) or node.op == "TensorArrayGradV3"):
        handle = node.inputs[0]
    return handle


def users_of(handle: Value) -> Iterator[Node]:
    for node in handle.consumers:
        if _passes_on(node):
            for alias in node.outputs:
                yield from users_of(alias)
        elif node.op != "TensorArrayGradV3":
            yield node


def _passes_on(node: Node) -> bool:
    return rule_of(node).storage is Storage.IDENTITY


def frame_of(tensor: Value) -> bytes | None:
    """The name of the loop that `tensor` has just entered."""
    node = tensor.producer
    while node and node.op in ("Merge", "Switch", "Identity"):
        node = node.inputs[0].producer
    return node.attributes["frame_name"] if node and node.op == "Enter" else None


def count_iterations(condition: Value, facts: Mapping[Value, Fact]) -> dict[bytes | None, int]:
    """Reads `counter < limit` in a loop's condition. Returns the iterations by the loop's name."""
    node = condition.producer
    if node and node.op == "LogicalAnd":
        counts = [count_iterations(term, facts) for term in node.inputs]
        return min(filter(None, counts), key=lambda count: min(count.values()), default={})
    if node and node.op == "Less":
        start, limit = (facts[tensor].value for tensor in node.inputs)
        if start is not None and limit is not None and start.shape == limit.shape == ():
            return {frame_of(node.inputs[0]): max(int(limit - start), 1)}
    return {}


def follow_store(node: Node, given: list[Fact], facts: dict[Value, Fact]) -> list[Fact]:
    """Sizes one use of a stack or an array, and notes in `facts` what a write puts there."""
    if node.op == "TensorArrayV3":
        length = None if given[0].value is None else int(given[0].value)
        return [Fact((2,), length=length), Fact(())]
    store = store_behind(node.inputs[0])
    held = facts[store]
    if node.op in WRITES:
        item = given[WRITES[node.op]]
        if node.op == "TensorArrayScatterV3":
            item = Fact(item.shape and item.shape[1:])
        facts[store] = held._replace(element=item)
        return [item if node.op == "StackPushV2" else Fact(())]
    element = held.element or UNKNOWN
    if node.op == "TensorArraySizeV3":
        return [Fact(()) if held.length is None else of_value(held.length)]
    if node.op == "TensorArrayGatherV3":
        return [UNKNOWN if element.shape is None else Fact((held.length, *element.shape))]
    return [element]


STORE_OPERATIONS = frozenset(WRITES) | {
    "StackPopV2",
    "TensorArrayGatherV3",
    "TensorArrayReadV3",
    "TensorArraySizeV3",
    "TensorArrayV3",
}
