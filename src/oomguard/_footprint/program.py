"""A graph as TensorFlow runs it: calls inlined, and duplicate or unused operations removed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

import tensorflow as tf

from oomguard._compat.tensorflow.graphs import called_graph, definition_of
from oomguard._footprint import kernels
from oomguard._graph.walk import ancestors, each_after_its_needs, reach

Shape = tuple[int | None, ...] | None
"""None stands for an unknown dimension, or for an unknown rank."""

_UNDECLARED_STATE = frozenset(
    ["FractionalAvgPool", "FractionalMaxPool", "InplaceAdd", "InplaceSub", "InplaceUpdate"]
)


@dataclass(eq=False, slots=True)
class Tensor:
    dtype: tf.DType
    traced_shape: Shape
    producer: "Node | None" = None
    consumers: list["Node"] = field(default_factory=list)
    # Comparing types is slow, and sizing asks these of every tensor.
    is_container: bool = field(init=False)
    element_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.is_container = self.dtype == tf.variant
        is_reference = self.dtype == tf.resource or self.dtype != self.dtype.base_dtype
        self.element_bytes = 0 if self.is_container or is_reference else self.dtype.size


@dataclass(eq=False, slots=True)
class Node:
    """One operation. `bodies` are a loop's condition and body, or a conditional's branches."""

    name: str
    op: str
    inputs: list[Tensor]
    after: list["Node"]
    attributes: Mapping[str, tf.compat.v1.AttrValue] = field(default_factory=dict)
    signature: tuple[Any, ...] = ()
    outputs: list[Tensor] = field(default_factory=list)
    bodies: list["Program"] = field(default_factory=list)
    pure: bool = False
    operation: tf.Operation = None
    traced_position: int = 0
    position: int = 0
    finish: int = 0

    def __repr__(self) -> str:
        # The generated one would follow every path through the graph.
        return f"Node({self.name!r}, {self.op})"

    def attribute(self, name: str) -> Any:
        setting = self.attributes[name]
        kind = setting.WhichOneof("value")
        return list(setting.list.i) if kind == "list" else getattr(setting, kind)

    def predecessors(self) -> list["Node"]:
        return [tensor.producer for tensor in self.inputs if tensor.producer] + self.after


@dataclass(eq=False)
class Program:
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    compiled: bool


def read_function(graph: tf.Graph, *, compiled: bool, scope: str = "") -> Program:
    """Returns the program of a traced function. Its captures are the last of its inputs."""
    return read_graph(graph, graph.inputs, graph.outputs, graph.control_outputs, compiled, scope)


def read_graph(
    graph: tf.Graph,
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    targets: Collection[tf.Operation],
    compiled: bool = False,
    scope: str = "",
) -> Program:
    """Returns the part of `graph` that computes `outputs` and runs `targets`, given `inputs`."""
    reader = _Reader(compiled)
    arguments = [Tensor(tensor.dtype, shape_of(tensor)) for tensor in inputs]
    results, finished = reader.read(graph, inputs, arguments, outputs, targets, [], scope)
    ends = [*finished, *(tensor.producer for tensor in results if tensor.producer)]
    needed = reach(ends, Node.predecessors)
    for position, node in enumerate(reader.nodes):
        node.traced_position = position
    # Breadth first, since TensorFlow's executor starts each operation once its inputs are ready.
    order = TopologicalSorter(
        {node: node.predecessors() for node in reader.nodes if node in needed}
    )
    nodes = list(order.static_order())
    for position, node in enumerate(nodes):
        node.position = node.finish = position
        for tensor in node.inputs:
            tensor.consumers.append(node)
    return Program(nodes, arguments, results, compiled)


def shape_of(tensor: tf.Tensor | tf.TensorSpec) -> Shape:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def successors_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Maps each node to the nodes that wait for it, listed once for each edge."""
    successors: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for predecessor in node.predecessors():
            successors[predecessor].append(node)
    return successors


class _Reader:
    def __init__(self, compiled: bool) -> None:
        self.nodes: list[Node] = []
        self._compiled = compiled
        self._computed: dict[tuple[object, ...], Node] = {}

    def read(
        self,
        graph: tf.Graph,
        parameters: Sequence[tf.Tensor],
        arguments: Sequence[Tensor],
        outputs: Sequence[tf.Tensor],
        targets: Collection[tf.Operation],
        gate: list[Node],
        scope: str,
    ) -> tuple[list[Tensor], list[Node]]:
        """Adds `graph`'s operations, none to start before `gate`. Returns outputs and targets."""
        tensors = {tensor.name: given for tensor, given in zip(parameters, arguments, strict=True)}
        finished: dict[str, list[Node]] = {tensor.op.name: [] for tensor in parameters}
        ends = [tensor.op for tensor in outputs] + list(targets)
        for operation in _in_dependency_order(graph, ends, {tensor.op for tensor in parameters}):
            inputs = [tensors[tensor.name] for tensor in _forward_inputs(operation)]
            after = [node for other in _awaited(operation) for node in finished[other.name]]
            results, finished[operation.name] = self._add(operation, inputs, after + gate, scope)
            for tensor, result in zip(operation.outputs, results, strict=True):
                tensors.setdefault(tensor.name, result)
        return (
            [tensors[tensor.name] for tensor in outputs],
            [node for target in targets for node in finished[target.name]],
        )

    def _add(
        self, operation: tf.Operation, inputs: list[Tensor], after: list[Node], scope: str
    ) -> tuple[list[Tensor], list[Node]]:
        """Returns the operation's results, and the nodes that must finish for it to be done."""
        op, name = operation.type, scope + operation.name
        if op == "IdentityN" or (op == "Identity" and not after):
            return inputs, [tensor.producer for tensor in inputs if tensor.producer] + after
        attributes = operation.node_def.attr
        compiled = self._compiled or (
            "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b
        )
        is_defun = definition_of(op) is None  # Such a call has the function's name as its type.
        if is_defun or (op in kernels.CALLS and compiled == self._compiled):
            body = called_graph(operation, op if is_defun else attributes["f"].func.name)
            gate = [self._barrier(name, after)] if after else []
            results, finished = self.read(
                body, body.inputs, inputs, body.outputs, body.control_outputs, gate, f"{name}/"
            )
            producers = [tensor.producer for tensor in results if tensor.producer]
            return results, [self._barrier(name, finished + producers + gate)]

        settings = sorted(key for key in attributes if not key.startswith("_"))
        signature = (op, *((key, attributes[key].SerializeToString()) for key in settings))
        key = (signature, tuple(inputs), tuple(after))
        node = self._computed.get(key)
        if node is None:
            node = Node(name, op, inputs, after, attributes, signature, operation=operation)
            node.outputs = [Tensor(out.dtype, shape_of(out), node) for out in operation.outputs]
            node.bodies = [
                read_function(called_graph(operation, body), compiled=compiled, scope=f"{name}/")
                for body in _functions_called(op, attributes)
            ]
            self.nodes.append(node)
            node.pure = not _has_state(operation) and op != "Placeholder"
            if node.pure and op not in kernels.NEW_LISTS:  # Each will hold something else.
                self._computed[key] = node
        return node.outputs, [node]

    def _barrier(self, name: str, after: list[Node]) -> Node:
        self.nodes.append(Node(name, "NoOp", [], after))
        return self.nodes[-1]


def _functions_called(op: str, attributes: Mapping[str, tf.compat.v1.AttrValue]) -> list[str]:
    """Branches come in the order in which their selector numbers them."""
    if op in kernels.LOOPS:
        return [attributes["cond"].func.name, attributes["body"].func.name]
    if op in kernels.CALLS:
        return [attributes["f"].func.name]
    if op not in kernels.BRANCHES:
        return []
    if "branches" in attributes:
        return [function.name for function in attributes["branches"].list.func]
    return [attributes["else_branch"].func.name, attributes["then_branch"].func.name]


def _forward_inputs(operation: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs, less the edge that closes a TF1 loop."""
    if operation.type in ("Merge", "RefMerge"):
        return [tensor for tensor in operation.inputs if "NextIteration" not in tensor.op.type]
    return operation.inputs


def _awaited(operation: tf.Operation) -> list[tf.Operation]:
    """The control inputs. The exit of a TF1 loop also waits for the loop's body."""
    if operation.type != "Exit":
        return operation.control_inputs
    merge = operation.inputs[0].op.inputs[0].op
    turns = [tensor.op for tensor in merge.inputs if tensor.op.type == "NextIteration"]
    return operation.control_inputs + turns


def _in_dependency_order(
    graph: tf.Graph, ends: list[tf.Operation], given: set[tf.Operation]
) -> list[tf.Operation]:
    """The operations that `ends` need, in the order of their creation where that is possible."""
    needed = ancestors(ends, given, control=True)

    def needs(operation: tf.Operation) -> list[tf.Operation]:
        earlier = [*(tensor.op for tensor in _forward_inputs(operation)), *_awaited(operation)]
        return [op for op in reversed(earlier) if op not in given]

    traced = (op for op in graph.get_operations() if op in needed and op not in given)
    return each_after_its_needs(traced, needs)


def _has_state(operation: tf.Operation) -> bool:
    if operation.type in kernels.CUDNN_RNNS | kernels.CUDNN_RNN_GRADIENTS:
        return bool(operation.get_attr("dropout"))  # Their only state is its generator.
    # These are not declared stateful, yet they draw numbers or overwrite their operand.
    return bool(operation.op_def.is_stateful or operation.type in _UNDECLARED_STATE)
