"""Predicting what a piece needs, so that a batch is split before it fails."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from oomguard._execution.batch import Batch
from oomguard._execution.rollback import size_of
from oomguard._footprint.peak import StepMemory
from oomguard._messages import logger

if TYPE_CHECKING:
    from oomguard._execution.executor import Executor

_Shapes = tuple[tuple[int, ...], ...]
_Measure = Callable[[StepMemory, _Shapes], int]


class Planner:
    """Sizes one traced program's graphs for any piece, and corrects itself from measured peaks.

    Sizes are bytes on top of what is in use between steps. One that cannot be estimated is 0,
    which leaves the decision to a real allocation.
    """

    def __init__(self, program: "Executor") -> None:
        self._program = program
        self._batch_on_device = "CPU" in program.step.device
        self._correction = 1.0
        self._memories: dict[tuple[Any, bool], StepMemory] = {}
        self._estimate = lru_cache(self._estimate_afresh)

    def need(self, batch: Batch, size: int, *, accumulated: bool = False) -> int:
        """What a piece of `size` needs: alone, or with its gradients added to the batch's."""
        return round(self._piece(StepMemory.peak, batch, size, accumulated) * self._correction)

    def least_pool(self, batch: Batch, size: int, *, accumulated: bool = False) -> int:
        """What must be free for the allocator to place that piece's largest tensors."""
        pool = self._piece(StepMemory.least_pool, batch, size, accumulated)
        # XLA's largest tensor is nearly all of the peak, so what corrects one corrects the other.
        return round(pool * self._correction) if self._program.step.jit_compile else pool

    def update(self, batch: Batch) -> int:
        """What the update needs: every gradient, and its temporaries."""
        program = self._program
        if not program.piece.calls:
            return 0
        return self._estimate(StepMemory.peak, program.update, tuple(self._gradient_shapes(batch)))

    def learn(self, estimated: int, measured: int) -> None:
        if estimated and measured:
            self._correction *= measured / estimated

    def _piece(self, measure: _Measure, batch: Batch, size: int, accumulated: bool) -> int:
        program, piece = self._program, self._program.piece
        if accumulated:
            # XLA hands over all its gradients at once; otherwise each is added as it appears.
            jit = program.step.jit_compile
            function, held = (
                piece.traced if jit else program.accumulation.adder(piece),
                self._sums(),
            )
        else:
            function, held = program.whole_piece.traced, size_of(program.whole_piece.written)
        weights = (2 + len(piece.weighing.divisors),)
        # Splitting a batch that fits has a price. Splitting a little finer has next to none.
        peak = self._estimate(
            measure, function, (*batch.shapes_at(size), weights), size < batch.size
        )
        already_there = batch.bytes * size // max(batch.size, 1) if self._batch_on_device else 0
        return peak and max(peak - already_there, 1) + held

    def _sums(self) -> int:
        piece = self._program.piece
        dense = size_of([spec for spec in piece.gradient_specs if isinstance(spec, tf.TensorSpec)])
        return dense + size_of(piece.written)

    def _gradient_shapes(self, batch: Batch) -> list[tuple[int, ...]]:
        # A sparse gradient has a row for each lookup, and the batch's integers bound those.
        lookups = max(
            (p.shape.num_elements() for p in batch.components if p.dtype.is_integer),
            default=batch.size,
        )
        shapes: list[tuple[int, ...]] = []
        for spec, weight in zip(
            self._program.piece.gradient_specs, self._program.piece.weights, strict=True
        ):
            is_sparse = isinstance(spec, tf.IndexedSlicesSpec)
            shapes += (
                [(lookups, *weight.shape[1:]), (lookups,)] if is_sparse else [tuple(weight.shape)]
            )
        return shapes

    def _estimate_afresh(
        self, measure: _Measure, traced: Any, shapes: _Shapes, cautious: bool = False
    ) -> int:
        try:
            if (key := (traced, cautious)) not in self._memories:
                jit_compile = self._program.step.jit_compile
                self._memories[key] = StepMemory(traced, jit_compile=jit_compile, cautious=cautious)
            return measure(self._memories[key], shapes)
        except Exception:
            logger.debug("could not estimate the step's memory", exc_info=True)
            return 0
