"""A whole batch in one call: snapshot the state, compute, and only then write."""

import tensorflow as tf

from oomguard._compat.tensorflow import functions
from oomguard._compat.tensorflow.variables import local_variable, restore_value, shared_value
from oomguard._execution.batch import Batch
from oomguard._execution.trace import TracedStep
from oomguard._execution.update import cut_short_on_oom
from oomguard._types import AnyTensor, ConcreteFunction, Nest

_IDLE, _COMPUTING, _UPDATING = range(3)


class Transaction:
    """The path of a batch that fits, so it must cost no more than the unguarded step.

    It does inside one graph what `Snapshot`, a traced step and its update would do in three calls.
    A variable records how far the graph got, which tells a failure what can still be undone.
    """

    def __init__(self, trace: TracedStep, update: ConcreteFunction | None) -> None:
        self._step, self._update = trace, update
        self._stage = local_variable(tf.constant(_IDLE, tf.int64))
        self._saved: list[tf.Variable] = []
        for variable in trace.written:
            with tf.device(variable.device):
                self._saved.append(local_variable(tf.zeros([], variable.dtype)))
        self._run = trace.compile(self._trace, trace.signature.specs)

    def __call__(self, batch: Batch) -> Nest:
        try:
            return functions.call_flat(self._run, batch.components)
        except Exception:
            stage = int(self._stage.numpy())
            self._enter(_IDLE)
            if stage == _UPDATING:
                with cut_short_on_oom():
                    raise
            if stage == _COMPUTING:
                for variable, saved in zip(self._step.written, self._saved, strict=True):
                    restore_value(variable, shared_value(saved))
            raise

    def release(self) -> None:
        """Drops the snapshot from before the last step, which can be a copy of the weights."""
        for saved in self._saved:
            restore_value(saved, tf.zeros([], saved.dtype))

    def _enter(self, stage: int) -> tf.Operation:
        return restore_value(self._stage, tf.constant(stage, tf.int64))

    def _trace(self, tensors: list[AnyTensor]) -> Nest:
        pairs = zip(self._step.written, self._saved, strict=True)
        with tf.control_dependencies([restore_value(s, shared_value(v)) for v, s in pairs]):
            computing = self._enter(_COMPUTING)
        with tf.control_dependencies([computing]):
            result = self._step(tensors)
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
