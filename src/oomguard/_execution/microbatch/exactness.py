"""The exactness check: how a step's micro-batches add up, and why they may not."""

import math
import statistics
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from oomguard._compat.keras.losses import metrics_of_users
from oomguard._execution.batch import Batch
from oomguard._execution.loss_factors import loss_factors
from oomguard._execution.microbatch.accumulation import Accumulation
from oomguard._execution.microbatch.sketch import TOLERANCE, sample_of, sketches_agree
from oomguard._execution.rollback import Snapshot, is_random_state
from oomguard._messages import Caveat, caveat
from oomguard._types import Array, Gradient, Nest

_NOISE = 0.15


def check_exactness(accumulation: Accumulation, batch: Batch, size: int) -> list[Caveat]:
    """Returns each reason why micro-batches of `size` may change the result.

    The first call runs trials, which also tell `accumulation` how to add up the results.
    """
    if accumulation.caveats is None:
        sparse = _find_shared_rows(accumulation, batch.slice(0, max(size // 2, 1)))
        accumulation.summed = _sums_its_loss(accumulation, batch, size)
        find_summed_outputs(accumulation, batch, size)
        found = [*sparse, *_caveats(accumulation, size), *_mixing(accumulation, batch, size)]
        accumulation.caveats = found
    return accumulation.caveats


def find_summed_outputs(accumulation: Accumulation, batch: Batch, size: int) -> set[int]:
    """Returns the positions of a custom step's totals, which two copies of some samples double.

    Where that is unclear, counts add up, and so do other numbers if the loss does.
    """
    trace = accumulation.trace
    if accumulation.summed_outputs is not None or trace.step.is_built_in:
        return accumulation.summed_outputs or set()
    ratios = [math.nan] * len(trace.outputs_of_batch)
    is_count = [False] * len(ratios)
    if size > 1:
        samples = batch.slice(0, size // 2)
        results = (_outputs(accumulation, Batch.joined([samples] * copies)) for copies in (1, 2))
        for position, (once, twice) in enumerate(zip(*results, strict=True)):
            if _is_numeric(once) and (norm := np.linalg.norm(_digest(once))):
                ratios[position] = float(np.linalg.norm(_digest(twice)) / norm)
            is_count[position] = _is_numeric(once) and once.dtype.is_integer
    like_the_loss = accumulation.summed and not trace.rescaling.has_opaque_loss

    def is_summed(position: int) -> bool:
        if any(abs(ratios[position] / clear - 1) < _NOISE for clear in (1, 2)):
            return ratios[position] > math.sqrt(2)
        return trace.outputs_of_batch[position] and (is_count[position] or like_the_loss)

    accumulation.summed_outputs = set(filter(is_summed, range(len(ratios))))
    return accumulation.summed_outputs


def _find_shared_rows(accumulation: Accumulation, samples: Batch) -> list[Caveat]:
    """A second copy of some samples adds no rows to a sparse gradient if they share lookups."""
    if not any(isinstance(s, tf.IndexedSlicesSpec) for s in accumulation.trace.gradient_specs):
        return []
    once, twice = map(accumulation.sparse_rows, (samples, Batch.joined([samples] * 2)))
    counts = list(zip(once, twice, strict=True))
    accumulation.shared_rows = {i for i, (a, b) in enumerate(counts) if 0 < a == b}
    return [] if all(b in (a, 2 * a) for a, b in counts) else [caveat("sparse-rows")]


def _sums_its_loss(accumulation: Accumulation, batch: Batch, size: int) -> bool:
    """Finds out whether a loss that the user's own code reduces is a sum or a mean.

    Two copies of some samples give twice the gradient of one under a sum, and the same under a
    mean, BatchNorm or not. Random layers blur the ratio, so an unclear one is measured again.
    """
    half = size // 2
    if half == 0 or not _reduces_its_own_loss(accumulation):
        return False
    ratios = []
    for start in range(0, batch.size - half + 1, half)[:5]:
        doubled = Batch.joined([batch.slice(start, start + half)] * 2)
        pairs = zip(*(_sketch(accumulation, doubled, count) for count in (1, 2)), strict=True)
        norms = [(np.linalg.norm(together), np.linalg.norm(apart)) for together, apart in pairs]
        usable = [float(together / apart) for together, apart in norms if 0 < apart < math.inf]
        if usable:
            ratios.append(max(usable))
            if min(abs(ratios[-1] - 1), abs(ratios[-1] - 2)) < TOLERANCE:
                return ratios[-1] > math.sqrt(2)
    return bool(ratios) and statistics.median(ratios) > math.sqrt(2)


def _reduces_its_own_loss(accumulation: Accumulation) -> bool:
    trace = accumulation.trace
    return trace.rescaling.has_opaque_loss or not trace.step.is_built_in


def _caveats(accumulation: Accumulation, size: int) -> Iterator[Caveat]:
    """Yields those that the trace itself shows."""
    trace = accumulation.trace
    yield from (*trace.step.caveats, *trace.rescaling.caveats)
    if accumulation.summed:
        yield caveat("assumed-reduction", reduction="sum", reason="it grows with the batch")
    elif size == 1 and _reduces_its_own_loss(accumulation):
        yield caveat("assumed-reduction", reduction="mean", reason="one sample cannot show which")
    if len(trace.calls) > 1 or not trace.ends_with_updates:
        yield caveat("deferred-updates")
    if _draws_random_numbers(accumulation):
        yield caveat("random-draws")
    if paced := accumulation.paced:
        yield caveat("moving-state", name=paced[0].name, how="by the micro-batches' mean change")
    averaged = trace.rescaling.averaged_metrics
    yield from (caveat("averaged-metric", name=name) for name in averaged)
    own = (name for name in metrics_of_users(trace.step.metrics()) if name not in averaged)
    yield from (caveat("own-metric", name=name) for name in own)


def _mixing(accumulation: Accumulation, batch: Batch, size: int) -> Iterator[Caveat]:
    """Compares a micro-batch with its two halves, unless the model is known not to mix samples."""
    if accumulation.trace.step.keeps_samples_apart and batch.is_dense:
        return
    if size == 1:
        yield caveat("unchecked", reason="a micro-batch is a single sample")
    elif _draws_random_numbers(accumulation):
        yield caveat("unchecked", reason="random layers make any two trials differ")
    else:
        function = accumulation.trace.function
        whole, halves = (_sketch(accumulation, batch.slice(0, size), count) for count in (1, 2))
        if not sketches_agree(whole, halves, function.graph.get_operations() if function else ()):
            yield caveat("mixes-samples")


def _draws_random_numbers(accumulation: Accumulation) -> bool:
    trace = accumulation.trace
    return trace.has_random_kernels or any(map(is_random_state, trace.written))


def _outputs(accumulation: Accumulation, samples: Batch) -> list[Nest]:
    trace = accumulation.traces.for_micro_batch(samples)
    with Snapshot(trace.written).restored():
        return tf.nest.flatten(trace(samples.tensors, loss_factors()).outputs)


def _sketch(accumulation: Accumulation, batch: Batch, count: int) -> list[Array]:
    """Returns a small linear digest of the gradients or, if there are none, of each output."""
    with Snapshot(accumulation.trace.written).restored():
        (gradients, outputs), _ = accumulation(batch, count)
    if gradients:
        return [np.concatenate([_digest(gradient) for gradient in gradients])]
    return [_digest(t) for t in tf.nest.flatten(outputs, expand_composites=True) if _is_numeric(t)]


def _is_numeric(value: object) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)


def _digest(tensor: Gradient) -> Array:
    if isinstance(tensor, tf.IndexedSlices):
        tensor = tf.math.unsorted_segment_sum(tensor.values, tensor.indices % 16, 16)
    return np.asarray(sample_of(tensor)).astype(np.float64)
