"""Telling totals from means, for micro-batches that each run the whole step.

A second copy of some samples doubles a total and leaves a mean as it is, BatchNorm or not. This
only makes an inexact result a sensible one. No claim of exactness rests on it.
"""

from typing import NamedTuple

import tensorflow as tf

from oomguard._execution.batch import Batch
from oomguard._execution.rollback import Snapshot
from oomguard._execution.traces import Traces

# Where dropout makes the copies differ, a total still grows by √2, and a mean shrinks.
_GROWTH_OF_A_TOTAL = 1.25


class Totals(NamedTuple):
    """Whether the gradients add up over samples, and the positions of the outputs that do."""

    gradients: bool = False
    outputs: frozenset[int] = frozenset()


def find_totals(traces: Traces, micro_batch: Batch) -> Totals:
    """Runs the step twice, and changes nothing. One sample cannot show a total."""
    if micro_batch.size < 2 or traces.step.phase == "predict":
        return Totals()
    half = micro_batch.slice(0, micro_batch.size // 2)
    once, twice = (_norms(traces, Batch.joined([half] * copies)) for copies in (1, 2))
    gradients, *outputs = (b > _GROWTH_OF_A_TOTAL * a for a, b in zip(once, twice, strict=True))
    return Totals(gradients, frozenset(place for place, grows in enumerate(outputs) if grows))


def _norms(traces: Traces, samples: Batch) -> list[float]:
    """That of all the gradients, and then that of each output."""
    trace = traces.for_micro_batch(samples)
    with Snapshot(trace.written).restored():
        gradients, outputs = trace(samples.tensors)
    return [sum(map(_norm, gradients)), *map(_norm, tf.nest.flatten(outputs))]


def _norm(value: object) -> float:
    if isinstance(value, tf.IndexedSlices):
        value = tf.math.unsorted_segment_sum(value.values, value.indices % 16, 16)
    if not (isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)):
        return 0.0
    # A product with itself needs no copy of a large gradient.
    row = tf.cast(tf.reshape(value, [1, -1]), tf.float32)
    return float(tf.matmul(row, row, transpose_b=True)[0, 0]) ** 0.5
