"""Following the edges of a TF1 graph."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
_WRITES = re.compile(r"(Resource)?(Sparse)?Apply\w+|Assign\w*|(Resource)?Scatter(?!Nd$)\w+")


def ancestors(
    ends: Iterable[Any], given: Collection[tf.Operation] = (), *, control: bool = False
) -> set[tf.Operation]:
    """Returns `ends` and what their values come from, going no further back than `given`.

    With `control`, also what merely has to run before them.
    """

    def earlier(op: tf.Operation) -> list[tf.Operation]:
        if op in given:
            return []
        return [*(tensor.op for tensor in op.inputs), *(op.control_inputs if control else ())]

    return reach((getattr(end, "op", end) for end in ends), earlier)


def reach(
    starts: Iterable[tf.Operation], neighbours: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    pending = list(starts)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += neighbours(op)
    return found


def consumers(op: tf.Operation) -> list[tf.Operation]:
    return [consumer for tensor in op.outputs for consumer in tensor.consumers()]


def written_by(operations: Iterable[tf.Operation]) -> set[str]:
    """Returns the names of the variables that `operations` write."""
    names = set()
    for op in operations:
        if _WRITES.fullmatch(op.type):
            while op.type not in VARIABLES and op.inputs:
                op = op.inputs[0].op
            names.add(op.name)
    return names


def names_of(variables: Iterable[Any]) -> set[str]:
    return {variable.name.partition(":")[0] for variable in variables}
