"""A whole batch in one call: note the state, compute, and only then write."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from oomguard._compat.tensorflow import functions
from oomguard._compat.tensorflow.variables import local_variable, restore_value, shared_value
from oomguard._execution.batch import Batch
from oomguard._execution.microbatch.loss_factors import piece_weights
from oomguard._execution.trace import Piece
from oomguard._execution.update import cut_short_on_shortage

_IDLE, _COMPUTING, _UPDATING = range(3)


class Transaction:
    """The path of a batch that fits, so it must cost no more than the stock step.

    It does inside one graph what `Snapshot`, a piece and an update would do in three calls. A
    variable records how far the graph got, which tells a failure what can still be undone.
    """

    def __init__(self, piece: Piece, update: Callable[[list[Any]], None] | None) -> None:
        self._piece, self._update = piece, update
        self._stage = local_variable(tf.constant(_IDLE, tf.int64))
        self._saved: list[tf.Variable] = []
        for variable in piece.written:
            with tf.device(variable.device):
                self._saved.append(local_variable(tf.zeros([], variable.dtype)))
        self._run = piece.compile(self._trace, piece.signature.specs)

    def __call__(self, batch: Batch) -> Any:
        try:
            return functions.call_flat(self._run, batch.components)
        except Exception:
            stage = int(self._stage.numpy())
            self._enter(_IDLE)
            if stage == _UPDATING:
                with cut_short_on_shortage():
                    raise
            if stage == _COMPUTING:
                for variable, saved in zip(self._piece.written, self._saved, strict=True):
                    restore_value(variable, shared_value(saved))
            raise

    def release(self) -> None:
        """Drops the state noted before the last step, which can be a whole copy of the weights."""
        for saved in self._saved:
            restore_value(saved, tf.zeros([], saved.dtype))

    def _enter(self, stage: int) -> Any:
        return restore_value(self._stage, tf.constant(stage, tf.int64))

    def _trace(self, tensors: list[Any]) -> Any:
        pairs = zip(self._piece.written, self._saved, strict=True)
        with tf.control_dependencies([restore_value(s, shared_value(v)) for v, s in pairs]):
            computing = self._enter(_COMPUTING)
        with tf.control_dependencies([computing]):
            result = self._piece(tensors, piece_weights())
        # Once a call is inlined, waiting for it means waiting for its writes, not its results.
        call = _last_call()
        finished = [call, *map(tf.identity, call.outputs)]
        if self._update:
            with tf.control_dependencies(finished):
                updating = self._enter(_UPDATING)
            with tf.control_dependencies([updating]):
                self._update(result.gradients)
            finished = [_last_call()]
        with tf.control_dependencies(finished):
            self._enter(_IDLE)
        return result.outputs


def _last_call() -> tf.Operation:
    operations = tf.compat.v1.get_default_graph().get_operations()
    return next(op for op in reversed(operations) if op.type.endswith("PartitionedCall"))
