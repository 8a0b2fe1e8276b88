"""Following the edges of a TensorFlow graph."""

import re
from collections.abc import Collection, Iterable

import tensorflow as tf

from oomguard._ir.walk import reach
from oomguard._types import Variable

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
