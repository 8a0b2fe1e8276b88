"""The memory of an update that runs in stages, with its slots and gradients on the host."""

from typing import NamedTuple

import tensorflow as tf

from oomguard._graph.update_stages import LARGE, Stage, StagedUpdate, bytes_of, inputs_of

# An op that calls a function, as each of Keras 2's compiled updates does, hides its temporaries.
_HIDDEN_TEMPORARIES = 2
# A slot's new value arrives before its old one is freed. From a GPU, it comes through a pool of
# pinned memory, which grows by doubling.
_HOST_COPIES = 3


class UpdateMemory(NamedTuple):
    """The most bytes that a stage takes on the device, and on the host beside the slots."""

    device: int
    host: int


def update_memory(update: StagedUpdate, rows: int) -> UpdateMemory:
    """`rows` is the most that a sparse gradient has."""
    stages = list(update.stages())
    waiting = [bytes_of(tensor, rows) for stage in stages for tensor in stage.outputs]
    peak = max((_peak(stage, rows) for stage in stages), default=0)
    working = max((_on_host(stage, rows) for stage in stages), default=0)
    return UpdateMemory(peak, working + sum(size for size in waiting if size >= LARGE))


def _on_host(stage: Stage, rows: int) -> int:
    if stage.is_summary:
        return _peak(stage, rows)
    return _HOST_COPIES * sum(bytes_of(it) for it in stage.inputs if it.name in stage.slots)


def _peak(stage: Stage, rows: int) -> int:
    """Counts a copy of everything that the stage is given, and its temporaries in their order.

    The copy of a weight stands for its new value, which may be computed beside the old.
    """
    last_use = {tensor.name: op for op in stage.operations for tensor in inputs_of(op)}
    returned = {tensor.name for tensor in stage.outputs}
    temporaries: dict[str, int] = {}
    peak = 0
    for op in stage.operations:
        if op.type not in ("ReadVariableOp", "Reshape"):
            temporaries.update({tensor.name: bytes_of(tensor, rows) for tensor in op.outputs})
        peak = max(peak, sum(temporaries.values()) + _hidden(op, rows))
        for tensor in (*inputs_of(op), *op.outputs):
            if last_use.get(tensor.name, op) is op and tensor.name not in returned:
                temporaries.pop(tensor.name, None)
    return peak + sum(bytes_of(tensor, rows) for tensor in stage.inputs)


def _hidden(op: tf.Operation, rows: int) -> int:
    if not op.type.endswith(("PartitionedCall", "While", "Case")):
        return 0
    return _HIDDEN_TEMPORARIES * max((bytes_of(t, rows) for t in inputs_of(op)), default=0)
