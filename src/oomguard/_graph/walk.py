"""Following the edges of a graph."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

import tensorflow as tf

from oomguard._types import Variable

_Vertex = TypeVar("_Vertex")

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
APPLIES = re.compile(r"(Resource)?(Sparse)?Apply\w+")  # An optimizer's fused updates.
WRITES = re.compile(rf"{APPLIES.pattern}|Assign\w*|(Resource)?Scatter(?!Nd$)\w+")


def ancestors(
    ends: Iterable[tf.Operation | tf.Tensor],
    given: Collection[tf.Operation] = (),
    *,
    control: bool = False,
) -> set[tf.Operation]:
    """Returns the operations that compute `ends`, going no further back than those in `given`.

    With `control`, control dependencies are followed too.
    """

    def earlier(op: tf.Operation) -> list[tf.Operation]:
        if op in given:
            return []
        return [*(tensor.op for tensor in op.inputs), *(op.control_inputs if control else ())]

    return reach((getattr(end, "op", end) for end in ends), earlier)


def reach(
    starts: Iterable[_Vertex], neighbours: Callable[[_Vertex], Iterable[_Vertex]]
) -> set[_Vertex]:
    """Returns `starts` and everything that is reached by following `neighbours` from them."""
    found: set[_Vertex] = set()
    pending = list(starts)
    while pending:
        if (vertex := pending.pop()) not in found:
            found.add(vertex)
            pending += neighbours(vertex)
    return found


def each_after_its_needs(
    ends: Iterable[_Vertex], needs: Callable[[_Vertex], Sequence[_Vertex]]
) -> list[_Vertex]:
    """Sorts topologically: `ends` keep their order, and each dependency comes as late as it can."""
    pending = [(end, False) for end in ends][::-1]
    ordered, seen = [], set()
    while pending:
        vertex, is_ready = pending.pop()
        if is_ready:
            ordered.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            pending += [(vertex, True), *((need, False) for need in reversed(needs(vertex)))]
    return ordered


def consumers(op: tf.Operation) -> list[tf.Operation]:
    return [consumer for tensor in op.outputs for consumer in tensor.consumers()]


def written_by(operations: Iterable[tf.Operation]) -> set[str]:
    """Returns the names of the variables that `operations` write."""
    names = set()
    for op in operations:
        if WRITES.fullmatch(op.type):
            while op.type not in VARIABLES and op.inputs:
                op = op.inputs[0].op
            names.add(op.name)
    return names


def names_of(variables: Iterable[Variable]) -> set[str]:
    return {variable.name.partition(":")[0] for variable in variables}
