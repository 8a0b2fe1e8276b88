"""Refusing an update that is NaN or infinite only because its batch was split inexactly.

A loss that divides by a count over the batch, such as that of its labelled tokens, is 0/0 on a
micro-batch where the count is zero. A sample that is bad in itself spoils any micro-batch that it
is in. So samples that turn finite in other company were spoilt by the split.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from oomguard._compat.keras.optimizers import scales_loss
from oomguard._diagnosis.classify import is_recoverable
from oomguard._execution.batch import Batch
from oomguard._execution.rollback import Snapshot
from oomguard._execution.trace import StepResult, TracedStep
from oomguard._execution.traces import Traces
from oomguard._types import Nest

Bounds = tuple[int, int]
_MOST_PARTNERS = 3


class NonFiniteSplitError(Exception):
    """Names the loss, as a clause. The step has changed nothing."""


def all_finite(values: Nest) -> tf.Tensor:
    """A sum is finite only if its terms are, and takes no memory of their size."""
    flat = [v for v in tf.nest.flatten(values, expand_composites=True) if isinstance(v, tf.Tensor)]
    floats = [value for value in flat if value.dtype.is_floating]
    # In half precision, a sum of finite terms can overflow.
    sums = [tf.reduce_sum(value * 0 if value.dtype.size < 4 else value) for value in floats]
    return tf.reduce_all([True, *(tf.math.is_finite(total) for total in sums)])


def is_healthy(trace: TracedStep, result: StepResult) -> bool:
    """Whether a call of `trace` that has just returned `result` leads to finite weights."""
    if any(map(scales_loss, trace.step.optimizers)):  # Its gradients overflow on purpose.
        return bool(all_finite(result.outputs))
    trained = [variable.read_value() for variable in trace.written if variable.trainable]
    return bool(all_finite([result.gradients, trained]))


def refuse_if_split_is_to_blame(traces: Traces, batch: Batch, bounds: Sequence[Bounds]) -> None:
    """Raises `NonFiniteSplitError`, unless the whole batch would not be finite either."""

    def is_finite(*runs: Bounds) -> bool:
        trial = Batch.joined([batch.slice(*rows) for rows in runs])
        trace = traces.for_micro_batch(trial)
        try:
            with Snapshot(trace.written).restored():
                return is_healthy(trace, trace(trial.tensors))
        except Exception as error:
            # Two samples may not fit where one does. Then only the data can clear the split.
            if len(runs) == 1 or not is_recoverable(error):
                raise
            return bool(all_finite(trial.tensors))

    if split_is_to_blame(bounds, is_finite):
        raise NonFiniteSplitError(
            f"the loss in `{traces.step.name}` is NaN or infinite on a micro-batch, though not on "
            "the same samples among others. If it divides by a count that can be zero, use "
            "tf.math.divide_no_nan"
        )


def split_is_to_blame(bounds: Sequence[Bounds], is_finite: Callable[..., bool]) -> bool:
    """Whether some micro-batch is not finite, and each half of those is with half of another."""
    bad = [rows for rows in bounds if not is_finite(rows)]
    partners = sorted(set(bounds) - set(bad)) or list(bounds)
    partners = partners[:: -(len(partners) // _MOST_PARTNERS + 1)]
    return bool(bad) and all(
        any(is_finite(half, other) for rows in partners for other in _halves(rows) if other != half)
        for spoilt in bad
        for half in _halves(spoilt)
    )


def _halves(rows: Bounds) -> list[Bounds]:
    start, stop = rows
    middle = (start + stop) // 2
    return [(start, middle), (middle, stop)] if middle > start else [rows]
