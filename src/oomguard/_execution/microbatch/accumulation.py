"""Gradient accumulation: running a batch as micro-batches, and adding up their gradients."""

import functools
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.variables import local_variable, restore_value, shared_value
from oomguard._execution.batch import Batch
from oomguard._execution.loss_factors import FACTORS_SPEC, loss_factors, times
from oomguard._execution.microbatch.finite import all_finite
from oomguard._execution.microbatch.outputs import join_outputs, to_host
from oomguard._execution.microbatch.sparse import join_slices
from oomguard._execution.rollback import Snapshot, is_paced
from oomguard._execution.trace import StepResult, TracedStep
from oomguard._execution.traces import Traces
from oomguard._messages import Caveat
from oomguard._types import AnyTensor, ConcreteFunction, Gradient, Nest


class Accumulation:
    """Computes a batch's gradients and outputs from its micro-batches. It makes no update.

    Dense gradients are added into variables as they appear, so that one copy of them is enough;
    the variables hold memory only during a batch. Sparse gradients stay sparse.

    State that moves once a batch, such as BatchNorm's statistics, is put back after each
    micro-batch, and then moved by the mean of their changes.

    The exactness check sets these attributes:
        summed: Whether the loss that the user's own code reduces is a sum.
        summed_outputs: The positions of the outputs that add up over samples.
        shared_rows: The positions, among the sparse gradients, of those whose rows samples share.
        caveats: What else a split may do to the result.
    """

    def __init__(self, traces: Traces) -> None:
        self.traces = traces
        self.trace = trace = traces.deferred
        self.summed = False
        self.summed_outputs: set[int] | None = None
        self.shared_rows: set[int] = set()
        self.caveats: list[Caveat] | None = None
        self._adders: dict[TracedStep, ConcreteFunction] = {}
        self.paced = [variable for variable in trace.written if is_paced(variable)]
        self._unpaced = [variable for variable in trace.written if not is_paced(variable)]
        dense = [
            (weight, spec.dtype)
            for weight, spec in zip(trace.weights, trace.gradient_specs, strict=True)
            if isinstance(spec, tf.TensorSpec)
        ]
        moves = [(v, v.dtype if v.dtype.is_floating else tf.float64) for v in self.paced]
        self._sums = [_Sum(like, dtype, trace.step.device) for like, dtype in dense + moves]
        self._gradient_sums, self._move_sums = self._sums[: len(dense)], self._sums[len(dense) :]

        self._begin = trace.compile(self._zero_sums)
        self._finish = trace.compile(self._take_sums)

    def __call__(self, batch: Batch, count: int) -> tuple[StepResult, bool]:
        """Also returns whether the gradients are finite. On an error, the caller restores state."""
        trace, trace_for = self.trace, self.traces.for_micro_batch
        totals = self._divisor_totals(batch, count)
        predicting = trace.step.phase == "predict"
        sparse, outputs, sizes = [], [], []
        try:
            self._begin()
            for part in batch.split(count):
                factors = loss_factors(part.size / batch.size, totals, summed=self.summed)
                # XLA frees the buffers of variables that it fails to write, unless they are shared.
                # Earlier micro-batches made new ones, which the caller's snapshot does not hold.
                shared = Snapshot(self._unpaced)
                slices, output = self.adder(trace_for(part))(part.tensors, factors)
                sparse.append(slices)
                outputs.append(to_host(output) if predicting else output)
                sizes.append(part.size)
                del output, shared
            sums, sums_are_finite = self._finish()
        except BaseException:
            for total in self._sums:
                total.release()
            raise
        slices = [
            join_slices(parts, shared=position in self.shared_rows)
            for position, parts in enumerate(zip(*sparse, strict=True))
        ]
        is_finite = bool(sums_are_finite) and (not slices or bool(all_finite(slices)))
        gradients = [
            (sums if isinstance(spec, tf.TensorSpec) else slices).pop(0)
            for spec in trace.gradient_specs
        ]
        summed = self.summed_outputs or ()
        joined = join_outputs(
            outputs, sizes, trace.running_outputs, summed=summed, predicting=predicting
        )
        return StepResult(gradients, joined), is_finite

    def adder(self, trace: TracedStep) -> ConcreteFunction:
        """Returns the function that runs `trace` and adds its gradients to the sums."""
        add = functools.partial(self._add, trace)
        if trace.substitute:
            return add
        if trace not in self._adders:
            self._adders[trace] = trace.compile(add, trace.signature.specs, FACTORS_SPEC)
        return self._adders[trace]

    def sparse_rows(self, part: Batch) -> list[int]:
        with Snapshot(self.trace.written).restored():
            return list(map(int, self.traces.for_micro_batch(part).sparse_rows(part)))

    def _divisor_totals(self, batch: Batch, count: int) -> Iterable[float]:
        if not self.trace.rescaling.divisors:
            return ()
        trace_for = self.traces.for_micro_batch
        with Snapshot(self.trace.written).restored():
            return np.sum([trace_for(part).divisors(part) for part in batch.split(count)], axis=0)

    def _zero_sums(self) -> None:
        for total in self._sums:
            total.begin()

    def _add(
        self, trace: TracedStep, tensors: list[AnyTensor], factors: tf.Tensor
    ) -> tuple[list[Gradient], Nest]:
        share = factors[0]
        starts = [shared_value(variable) for variable in self.paced]
        result = trace(tensors, factors)

        for variable, start, total in zip(self.paced, starts, self._move_sums, strict=True):
            total.add(times(tf.cast(shared_value(variable) - start, total.dtype), share))
            restore_value(variable, start)

        # A loss that the user's own code sums needs no share, unless `Rescaling` made it a mean.
        summed = tf.constant(False) if trace.rescaling.has_opaque_loss else factors[1] > 0
        sums, sparse = iter(self._gradient_sums), []
        for gradient, (call, _) in zip(result.gradients, trace.gradient_owners, strict=True):
            carried = share if id(call.optimizer) in trace.rescaling.prescaled else 1.0
            factor = tf.where(summed, 1.0, share) / carried
            if isinstance(gradient, tf.IndexedSlices):
                values = times(gradient.values, factor)
                sparse.append(tf.IndexedSlices(values, gradient.indices))
            else:
                next(sums).add(times(gradient, factor))
        return sparse, result.outputs

    def _take_sums(self) -> tuple[list[tf.Tensor], tf.Tensor]:
        for variable, total in zip(self.paced, self._move_sums, strict=True):
            move = total.take() if variable.dtype.is_floating else tf.round(total.take())
            restore_value(variable, shared_value(variable) + tf.cast(move, variable.dtype))
        sums = [total.take() for total in self._gradient_sums]
        return sums, all_finite(sums)


class _Sum:
    """A running total that holds no memory between `take` and the next `begin`."""

    def __init__(self, like: tf.Variable, dtype: tf.DType, device: str) -> None:
        self._shape, self.dtype = like.shape, dtype
        # A mirrored variable is on every replica's device.
        with tf.device(device if hasattr(like, "values") else like.device):
            self._empty = tf.zeros([0], dtype)
            self._total = local_variable(self._empty)

    def begin(self) -> None:
        # A shape that is known only at run time keeps the zeros from becoming a stored constant.
        shape = tf.constant(self._shape.as_list(), tf.int32) + tf.size(self._total)
        restore_value(self._total, tf.zeros(shape, self.dtype))

    def add(self, value: tf.Tensor) -> None:
        self._total.assign_add(value, read_value=False)

    def take(self) -> tf.Tensor:
        # Grappler would take the variable's first shape, which is empty, for this one's.
        total = tf.reshape(self._total.read_value(), self._shape)
        self.release()
        return total

    def release(self) -> None:
        restore_value(self._total, self._empty)
