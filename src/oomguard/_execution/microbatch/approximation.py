"""Micro-batches that may change the result: each runs the step as if it were the batch.

This is the last resort, for an eager step, and for one whose samples meet in too much to keep.
"""

import functools
import math

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.variables import restore_value, shared_value
from oomguard._execution.batch import Batch
from oomguard._execution.microbatch.finite import all_finite
from oomguard._execution.microbatch.outputs import join_outputs, to_host
from oomguard._execution.microbatch.running_sum import RunningSum
from oomguard._execution.microbatch.totals import Totals, find_totals
from oomguard._execution.rollback import Snapshot
from oomguard._execution.trace import StepResult, TracedStep
from oomguard._execution.traces import Traces
from oomguard._types import AnyTensor, ConcreteFunction, Gradient, Nest

# A micro-batch's share of the samples, and what its gradients are multiplied by.
FACTORS = tf.TensorSpec([2], tf.float32)


class Approximation:
    """Averages the micro-batches' gradients, or adds them if the loss is a sum. Makes no update.

    State that moves once a batch, such as BatchNorm's statistics, is put back after each
    micro-batch, and then moved by the mean of their changes.
    """

    def __init__(self, traces: Traces) -> None:
        self._traces, self._trace = traces, traces.deferred
        trace = self._trace
        self._totals: Totals | None = None
        self._adders: dict[TracedStep, ConcreteFunction] = {}
        self.moving = trace.state.moving
        moving = set(map(id, self.moving))
        self._others = [variable for variable in trace.written if id(variable) not in moving]
        dense = [
            (weight, spec.dtype)
            for weight, spec in zip(trace.weights, trace.gradient_specs, strict=True)
            if isinstance(spec, tf.TensorSpec)
        ]
        moves = [(v, v.dtype if v.dtype.is_floating else tf.float64) for v in self.moving]
        self._sums = [
            # A mirrored variable is on every replica's device.
            RunningSum(v.shape, dtype, trace.step.device if hasattr(v, "values") else v.device)
            for v, dtype in dense + moves
        ]
        self._gradient_sums, self._move_sums = self._sums[: len(dense)], self._sums[len(dense) :]

    def totals(self, batch: Batch, size: int) -> Totals:
        """What adds up over micro-batches of `size`. The first call runs the step to find out."""
        if self._totals is None:
            self._totals = find_totals(self._traces, batch.slice(0, size))
        return self._totals

    def __call__(self, batch: Batch, count: int) -> tuple[StepResult, bool]:
        """Also returns whether the gradients are finite. On an error, the caller restores state."""
        trace, totals = self._trace, self.totals(batch, math.ceil(batch.size / count))
        predicting = trace.step.phase == "predict"
        sparse, outputs, sizes = [], [], []
        try:
            self._begin()
            for part in batch.split(count):
                share = part.size / batch.size
                factors = tf.constant(
                    np.array([share, 1 if totals.gradients else share], np.float32)
                )
                # XLA frees the buffers of variables that it fails to write, unless they are shared.
                # Earlier micro-batches made new ones, which the caller's snapshot does not hold.
                shared = Snapshot(self._others)
                slices, output = self.adder(self._traces.for_micro_batch(part))(
                    part.tensors, factors
                )
                sparse.append(slices)
                outputs.append(to_host(output) if predicting else output)
                sizes.append(part.size)
                del output, shared
            sums, sums_are_finite = self._finish()
        except BaseException:
            for total in self._sums:
                total.release()
            raise
        slices = list(map(_joined, zip(*sparse, strict=True)))
        is_finite = bool(sums_are_finite) and (not slices or bool(all_finite(slices)))
        gradients = [
            (sums if isinstance(spec, tf.TensorSpec) else slices).pop(0)
            for spec in trace.gradient_specs
        ]
        joined = join_outputs(
            outputs, sizes, trace.running_outputs, summed=totals.outputs, predicting=predicting
        )
        return StepResult(gradients, joined), is_finite

    def adder(self, trace: TracedStep) -> ConcreteFunction:
        """Returns the function that runs `trace` and adds its gradients to the sums."""
        add = functools.partial(self._add, trace)
        if trace.substitute:
            return add
        if trace not in self._adders:
            self._adders[trace] = trace.compile(add, trace.signature.specs, FACTORS)
        return self._adders[trace]

    @functools.cached_property
    def _begin(self) -> ConcreteFunction:
        def begin() -> None:
            for total in self._sums:
                total.begin()

        return self._trace.compile(begin)

    def _add(
        self, trace: TracedStep, tensors: list[AnyTensor], factors: tf.Tensor
    ) -> tuple[list[Gradient], Nest]:
        share, factor = tf.unstack(factors)
        starts = [shared_value(variable) for variable in self.moving]
        result = trace(tensors)

        for variable, start, total in zip(self.moving, starts, self._move_sums, strict=True):
            end = shared_value(variable)
            move = tf.where(end == start, tf.zeros_like(end), end - start)  # Either may be −inf.
            total.add(_times(tf.cast(move, total.dtype), share))
            restore_value(variable, start)

        sums, sparse = iter(self._gradient_sums), []
        for gradient in result.gradients:
            if isinstance(gradient, tf.IndexedSlices):
                sparse.append(tf.IndexedSlices(_times(gradient.values, factor), gradient.indices))
            else:
                next(sums).add(_times(gradient, factor))
        return sparse, result.outputs

    @functools.cached_property
    def _finish(self) -> ConcreteFunction:
        def finish() -> tuple[list[tf.Tensor], tf.Tensor]:
            for variable, total in zip(self.moving, self._move_sums, strict=True):
                move = total.take() if variable.dtype.is_floating else tf.round(total.take())
                restore_value(variable, shared_value(variable) + tf.cast(move, variable.dtype))
            sums = [total.take() for total in self._gradient_sums]
            return sums, all_finite(sums)

        return self._trace.compile(finish)


def _times(tensor: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return tensor * tf.cast(factor, tensor.dtype)


def _joined(parts: tuple[tf.IndexedSlices, ...]) -> tf.IndexedSlices:
    values, indices = [part.values for part in parts], [part.indices for part in parts]
    return tf.IndexedSlices(tf.concat(values, axis=0), tf.concat(indices, axis=0))
