"""Running a batch in pieces, and adding up their gradients."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.variables import local_variable, restore_value, shared_value
from oomguard._execution.batch import Batch
from oomguard._execution.microbatch.loss_factors import WEIGHTS_SPEC, piece_weights
from oomguard._execution.microbatch.outputs import join_pieces, to_host
from oomguard._execution.microbatch.sparse import join_slices
from oomguard._execution.rollback import Snapshot, is_paced
from oomguard._execution.trace import Piece


class Accumulation:
    """Computes a batch's gradients and outputs from its pieces. It makes no update.

    Dense gradients are added into variables as they appear, so that one copy of them is enough;
    the variables hold memory only during a batch. Sparse gradients stay sparse.

    State that moves once a batch, such as BatchNorm's statistics, is put back after each piece
    and then moved by the mean of what the pieces wanted.

    Attributes:
        shared_rows: The positions, among the sparse gradients, of those whose rows samples share.
    """

    def __init__(self, piece: Piece, piece_for: Callable[[Batch], Piece]) -> None:
        """`piece_for` gives the trace for a piece: `piece`, unless the step needs static sizes."""
        self._piece, self._piece_for = piece, piece_for
        self.shared_rows: set[int] = set()
        self._adders: dict[Piece, Any] = {}
        self.paced = [variable for variable in piece.written if is_paced(variable)]
        self._unpaced = [variable for variable in piece.written if not is_paced(variable)]
        dense = [
            (weight, spec.dtype)
            for weight, spec in zip(piece.weights, piece.gradient_specs, strict=True)
            if isinstance(spec, tf.TensorSpec)
        ]
        moves = [(v, v.dtype if v.dtype.is_floating else tf.float64) for v in self.paced]
        self._sums = [_Sum(like, dtype, piece.step.device) for like, dtype in dense + moves]
        self._gradient_sums, self._move_sums = self._sums[: len(dense)], self._sums[len(dense) :]

        self._begin = piece.compile(self._zero_sums)
        self._finish = piece.compile(self._take_sums)

    def __call__(
        self, batch: Batch, count: int, *, summed: bool, summed_outputs: Collection[int] = ()
    ) -> tuple[list[Any], Any]:
        """Returns the gradients and the outputs. After an error, the caller restores the state."""
        piece = self._piece
        totals = self._divisor_totals(batch, count)
        predicting = piece.step.phase == "predict"
        sparse, outputs, sizes = [], [], []
        try:
            self._begin()
            for part in batch.pieces(count):
                weights = piece_weights(part.size / batch.size, totals, summed=summed)
                # The caller's snapshot does not keep XLA from the buffers that earlier pieces made.
                shared = Snapshot(self._unpaced)
                slices, output = self.adder(self._piece_for(part))(part.tensors, weights)
                sparse.append(slices)
                outputs.append(to_host(output) if predicting else output)
                sizes.append(part.size)
                del output, shared
            dense = iter(self._finish())
        except BaseException:
            for total in self._sums:
                total.release()
            raise
        joined = (
            join_slices(parts, shared=position in self.shared_rows)
            for position, parts in enumerate(zip(*sparse, strict=True))
        )
        gradients = [
            next(dense if isinstance(spec, tf.TensorSpec) else joined)
            for spec in piece.gradient_specs
        ]
        return gradients, join_pieces(
            outputs, sizes, piece.running_outputs, summed=summed_outputs, predicting=predicting
        )

    def adder(self, piece: Piece) -> Any:
        """Returns the function that runs `piece` and adds its gradients to the sums."""
        if piece not in self._adders:
            add = functools.partial(self._add, piece)
            self._adders[piece] = piece.compile(add, piece.signature.specs, WEIGHTS_SPEC)
        return self._adders[piece]

    def sparse_rows(self, part: Batch) -> list[int]:
        with Snapshot(self._piece.written).restored():
            return list(map(int, self._piece_for(part).sparse_rows(part)))

    def _divisor_totals(self, batch: Batch, count: int) -> Any:
        if not self._piece.weighing.divisors:
            return ()
        with Snapshot(self._piece.written).restored():
            return np.sum([self._piece_for(p).divisors(p) for p in batch.pieces(count)], axis=0)

    def _zero_sums(self) -> None:
        for total in self._sums:
            total.begin()

    def _add(self, piece: Piece, tensors: list[Any], weights: tf.Tensor) -> tuple[list[Any], Any]:
        share = weights[0]
        starts = [shared_value(variable) for variable in self.paced]
        result = piece(tensors, weights)

        for variable, start, total in zip(self.paced, starts, self._move_sums, strict=True):
            total.add(_times(tf.cast(shared_value(variable) - start, total.dtype), share))
            restore_value(variable, start)

        # A loss that the user's own code sums needs no share, unless `Weighing` made it a mean.
        summed = tf.constant(False) if piece.weighing.has_opaque_loss else weights[1] > 0
        sums, sparse = iter(self._gradient_sums), []
        for gradient, (call, _) in zip(result.gradients, piece.gradient_owners, strict=True):
            carried = share if id(call.optimizer) in piece.weighing.prescaled else 1.0
            factor = tf.where(summed, 1.0, share) / carried
            if isinstance(gradient, tf.IndexedSlices):
                values = _times(gradient.values, factor)
                sparse.append(tf.IndexedSlices(values, gradient.indices))
            else:
                next(sums).add(_times(gradient, factor))
        return sparse, result.outputs

    def _take_sums(self) -> list[tf.Tensor]:
        for variable, total in zip(self.paced, self._move_sums, strict=True):
            move = total.take() if variable.dtype.is_floating else tf.round(total.take())
            restore_value(variable, shared_value(variable) + tf.cast(move, variable.dtype))
        return [total.take() for total in self._gradient_sums]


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
        total = self._total.read_value()
        self.release()
        return total

    def release(self) -> None:
        restore_value(self._total, self._empty)


def _times(tensor: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return tensor * tf.cast(factor, tensor.dtype)
