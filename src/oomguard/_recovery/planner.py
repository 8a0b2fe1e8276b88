"""Predicting what a piece needs, so that a batch is split before it fails."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from oomguard._footprint.peak import StepMemory
from oomguard._log import logger
from oomguard._recovery.batch import Batch
from oomguard._recovery.state import size_of

if TYPE_CHECKING:
    from oomguard._recovery.program import Program


class Planner:
    """Sizes one traced program's graphs for any piece, and corrects itself from measured peaks.

    Sizes are bytes on top of what is in use between steps. One that cannot be estimated is 0,
    which leaves the decision to a real allocation.
    """

    def __init__(self, program: "Program") -> None:
        self._program = program
        self._batch_on_device = "CPU" in program.step.device
        self._correction = 1.0
        self._peaks: dict[int, Callable[..., int]] = {}

    def whole(self, batch: Batch, size: int) -> int:
        """What a piece of `size` needs to run alone, with its own update or none."""
        piece = self._program.whole_piece
        copies = size_of(piece.written)
        return self._corrected(self._activations(piece.traced, batch, size), copies)

    def accumulated(self, batch: Batch, size: int) -> int:
        """What a piece of `size` needs when its gradients are added to the batch's."""
        program = self._program
        # XLA hands over all its gradients at once; otherwise each is added as it appears.
        jit = program.step.jit_compile
        function = program.piece.traced if jit else program.accumulation.adder(program.piece)
        return self._corrected(self._activations(function, batch, size), self._sums())

    def update(self, batch: Batch) -> int:
        """What the update needs: every gradient, and its temporaries."""
        program = self._program
        if not program.piece.calls:
            return 0
        return self._estimate(program.update, self._gradient_shapes(batch))

    def learn(self, estimated: int, measured: int) -> None:
        if estimated and measured:
            self._correction *= measured / estimated

    def _corrected(self, activations: int, fixed: int) -> int:
        return activations and round((activations + fixed) * self._correction)

    def _activations(self, function: Any, batch: Batch, size: int) -> int:
        weights = (2 + len(self._program.piece.weighing.divisors),)
        peak = self._estimate(function, [*batch.shapes_at(size), weights])
        already_there = batch.bytes * size // max(batch.size, 1) if self._batch_on_device else 0
        return peak and max(peak - already_there, 1)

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

    def _estimate(self, traced: Any, shapes: list[Any]) -> int:
        try:
            if id(traced) not in self._peaks:
                jit_compile = self._program.step.jit_compile
                self._peaks[id(traced)] = lru_cache(
                    StepMemory(traced, jit_compile=jit_compile).peak
                )
            return self._peaks[id(traced)](tuple(shapes))
        except Exception:
            logger.debug("could not estimate the step's memory", exc_info=True)
            return 0
