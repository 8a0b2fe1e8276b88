"""What splitting does to a particular step's result: read from its trace, or measured."""

import math
import statistics
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.keras.losses import metrics_of_users
from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.microbatch.loss_factors import piece_weights
from oomguard._execution.microbatch.outputs import concatenate
from oomguard._execution.rollback import Snapshot, is_random_state

_Sketch = list[np.ndarray[Any, Any]]

_SKETCH_LENGTH = 1024
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-3, 3e-2
_NOISE = 0.15


def audit(program: Executor, batch: Batch, piece_size: int) -> list[str]:
    """Works out how the program's pieces add up, and returns each reason why they may not."""
    sparse_caveats = _find_shared_rows(program, batch.slice(0, max(piece_size // 2, 1)))
    program.summed = _sums_its_loss(program, batch, piece_size)
    program.summed_outputs = find_summed_outputs(program, batch, piece_size)
    caveats = _caveats_of_splitting(program, batch, piece_size)
    return sparse_caveats + caveats + _caveats_of_metrics(program)


def _find_shared_rows(program: Executor, samples: Batch) -> list[str]:
    """A second copy of some samples adds no rows to a sparse gradient if they share lookups."""
    if not any(isinstance(spec, tf.IndexedSlicesSpec) for spec in program.piece.gradient_specs):
        return []
    once, twice = map(program.accumulation.sparse_rows, (samples, _doubled(samples)))
    counts = list(zip(once, twice, strict=True))
    program.accumulation.shared_rows = {i for i, (a, b) in enumerate(counts) if 0 < a == b}
    if all(b in (a, 2 * a) for a, b in counts):
        return []
    return ["a table is read both for each sample and for the batch, so its gradient has more rows"]


def _doubled(samples: Batch) -> Batch:
    return Batch(
        samples.nest([concatenate([t, t]) if t.shape.rank else t for t in samples.tensors])
    )


def _sums_its_loss(program: Executor, batch: Batch, piece_size: int) -> bool:
    """Finds out whether a loss that the user's own code reduces is a sum or a mean.

    Two copies of some samples give twice the gradient of one under a sum, and the same under a
    mean, BatchNorm or not. Random layers blur the ratio, so an unclear one is measured again.
    """
    half = piece_size // 2
    if half == 0 or (program.step.is_stock and not program.piece.weighing.has_opaque_loss):
        return False
    ratios = []
    for start in range(0, batch.size - half + 1, half)[:5]:
        doubled = _doubled(batch.slice(start, start + half))
        pairs = zip(_sketch(program, doubled, 1), _sketch(program, doubled, 2), strict=True)
        norms = [(np.linalg.norm(together), np.linalg.norm(apart)) for together, apart in pairs]
        usable = [float(together / apart) for together, apart in norms if 0 < apart < math.inf]
        if usable:
            ratios.append(max(usable))
            if min(abs(ratios[-1] - 1), abs(ratios[-1] - 2)) < _TOLERANCE:
                return ratios[-1] > math.sqrt(2)
    return bool(ratios) and statistics.median(ratios) > math.sqrt(2)


def find_summed_outputs(program: Executor, batch: Batch, piece_size: int) -> set[int]:
    """Returns the positions of a custom step's totals, which two copies of some samples double.

    Where that is unclear, counts add up, and so do other numbers if the loss does.
    """
    if program.step.is_stock:
        return set()
    piece = program.piece
    ratios = [math.nan] * len(piece.outputs_of_batch)
    is_count = [False] * len(ratios)
    if piece_size > 1:
        samples = batch.slice(0, piece_size // 2)
        pairs = zip(_outputs(program, samples), _outputs(program, _doubled(samples)), strict=True)
        for position, (once, twice) in enumerate(pairs):
            if _is_numeric(once) and (norm := np.linalg.norm(_digest(once))):
                ratios[position] = float(np.linalg.norm(_digest(twice)) / norm)
            is_count[position] = _is_numeric(once) and once.dtype.is_integer
    like_the_loss = program.summed and not piece.weighing.has_opaque_loss

    def is_summed(position: int) -> bool:
        if any(abs(ratios[position] / clear - 1) < _NOISE for clear in (1, 2)):
            return ratios[position] > math.sqrt(2)
        return piece.outputs_of_batch[position] and (is_count[position] or like_the_loss)

    return set(filter(is_summed, range(len(ratios))))


def _outputs(program: Executor, part: Batch) -> list[Any]:
    with Snapshot(program.piece.written).restored():
        return tf.nest.flatten(program.piece_for(part)(part.tensors, piece_weights()).outputs)


def _caveats_of_metrics(program: Executor) -> list[str]:
    averaged = dict.fromkeys(program.piece.weighing.averaged_metrics)
    own = [name for name in metrics_of_users(program.step.metrics()) if name not in averaged]
    return [f"the metric `{name}` is averaged over pieces" for name in averaged] + [
        f"the metric `{name}` sees one piece at a time" for name in own
    ]


def _caveats_of_splitting(program: Executor, batch: Batch, piece_size: int) -> list[str]:
    step, piece = program.step, program.piece
    caveats = [*step.doubts, *dict.fromkeys(piece.weighing.doubts)]
    if program.summed:
        caveats.append("the loss grows with the batch, so its pieces are added, not averaged")
    elif piece_size == 1 and (piece.weighing.has_opaque_loss or not step.is_stock):
        caveats.append("the loss is taken to be a mean over samples; one at a time cannot show it")
    if len(piece.calls) > 1 or not piece.ends_with_updates:
        caveats.append("the step's updates all wait for the last piece, so none sees another's")
    if any(map(is_random_state, piece.written)) or piece.has_random_kernels:
        caveats.append("random layers such as Dropout draw other numbers, with the same odds")
    if caveats:
        return caveats

    if program.accumulation.paced:
        return [f"`{program.accumulation.paced[0].name}` moves by the mean of the pieces' changes"]
    if step.keeps_samples_apart and batch.is_dense:
        return []
    if piece_size == 1:
        return ["the model has layers of its own, and single samples cannot show if they mix any"]
    if not _halves_agree(program, batch.slice(0, piece_size)):
        return ["a trial piece differed from its two halves: the model mixes samples"]
    return []


def _halves_agree(program: Executor, piece: Batch) -> bool:
    traced = program.piece.traced
    types = (
        {t.dtype for op in traced.graph.get_operations() for t in op.outputs} if traced else set()
    )
    tolerance = _HALF_PRECISION_TOLERANCE if types & {tf.float16, tf.bfloat16} else _TOLERANCE
    return all(
        whole.shape == halves.shape
        and np.linalg.norm(whole - halves) <= tolerance * np.linalg.norm(whole)
        for whole, halves in zip(
            _sketch(program, piece, 1), _sketch(program, piece, 2), strict=True
        )
    )


def _sketch(program: Executor, batch: Batch, count: int) -> _Sketch:
    """Returns a small linear digest of the gradients or, if there are none, of each output."""
    gradients, outputs = _attempt(program, batch, count)
    if gradients:
        return [np.concatenate([_digest(gradient) for gradient in gradients])]
    tensors = tf.nest.flatten(outputs, expand_composites=True)
    return [_digest(t) for t in tensors if _is_numeric(t)]


def _attempt(program: Executor, batch: Batch, count: int) -> tuple[list[Any], Any]:
    with Snapshot(program.piece.written).restored():
        return program.accumulation(
            batch, count, summed=program.summed, summed_outputs=program.summed_outputs or ()
        )


def _is_numeric(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)


def _digest(tensor: Any) -> np.ndarray[Any, Any]:
    if isinstance(tensor, tf.IndexedSlices):
        tensor = tf.math.unsorted_segment_sum(tensor.values, tensor.indices % 16, 16)
    flat = tf.reshape(tensor, [-1])
    # An odd stride visits every column of the usual power-of-two layer.
    return np.asarray(flat[:: flat.shape[0] // _SKETCH_LENGTH | 1]).astype(np.float64)
