"""The ways to run one step on batches of one signature. Each is traced when first needed."""

import sys
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import tensorflow as tf

from oomguard._compat.keras import optimizers
from oomguard._compat.tensorflow.functions import without_constant_folding
from oomguard._compat.tensorflow.replicas import NeedsPeersError
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._execution.batch import Batch
from oomguard._execution.costs import Planner
from oomguard._execution.microbatch.accumulation import Accumulation
from oomguard._execution.microbatch.loss_factors import WEIGHTS_SPEC, piece_weights
from oomguard._execution.rollback import Snapshot, size_of
from oomguard._execution.signature import Signature
from oomguard._execution.step import Step
from oomguard._execution.trace import NestedUpdateError, Piece
from oomguard._execution.transaction import Transaction
from oomguard._execution.update import compile_update, cut_short_on_shortage


class Executor:
    """Every method but `stock` leaves no trace if it fails, or raises `UpdateCutShortError`.

    Attributes:
        summed: Whether the loss that the user's own code reduces is a sum.
        summed_outputs: The positions of the outputs that add up over samples; None until known.
        caveats: What else a split may do to the result; None until the first split.
    """

    def __init__(self, step: Step, signature: Signature, example: Batch) -> None:
        self.step, self.signature = step, signature
        # An eager step is watched on one sample; a trace needs only the usual size.
        self._example = example.slice(0, 1) if step.eager else None
        self._usual_size = example.size
        self.summed = False
        self.summed_outputs: set[int] | None = None
        self.caveats: list[str] | None = None
        self._of_other_sizes: list[Executor] = []
        self._fixed: dict[Hashable, Transaction] = {}
        self._has_fixed_shapes = False

    @classmethod
    def serving(cls, step: Step, batch: Batch, known: list["Executor"]) -> "Executor":
        """Returns a program for `batch` from `known`, adding the most general one that traces."""
        exact, general = batch.signature(any_size=False), batch.signature(any_size=True)
        for program in known:
            if program.signature.admits(exact):
                return program
        wider = [known[-1].signature.widened(general)] if known else []
        for signature in (*filter(None, wider), general, exact):
            program = cls(step, signature, batch)
            program._usual_size = known[0]._usual_size if known else batch.size
            try:
                _ = step.eager or program.piece
                break
            except Exception as error:
                # Code that needs static shapes fails in any number of ways on unknown ones.
                if (
                    signature is exact
                    or is_out_of_memory(error)
                    or isinstance(error, NeedsPeersError)
                ):
                    raise
        known[:] = [*(old for old in known if not signature.admits(old.signature)), program]
        return program

    def _trace(self, *, hold_updates: bool) -> Piece:
        return Piece(self.step, self.signature, self._usual_size, self._example, hold_updates)

    @cached_property
    def piece(self) -> Piece:
        """The step with its updates held back; with them left in, if they are out of reach."""
        try:
            piece = self._trace(hold_updates=True)
        except NestedUpdateError:
            return self._in_place
        return self._in_place if piece.calls and piece.updates_by_itself else piece

    @cached_property
    def _in_place(self) -> Piece:
        return self._trace(hold_updates=False)

    @cached_property
    def whole_piece(self) -> Piece:
        """What runs a whole batch. A step that goes on after an update is left as it is."""
        return self.piece if self.piece.ends_with_updates else self._in_place

    @cached_property
    def waits_for_peers(self) -> bool:
        """Whether other processes may join the step before its update, and so count its runs."""
        if not (self.step.has_peers or "horovod" in sys.modules):
            return False
        return self.step.eager or self.piece.has_collectives

    @property
    def has_peers(self) -> bool:
        return self.step.has_peers or self.waits_for_peers

    @property
    def unsplittable(self) -> str | None:
        if self.waits_for_peers:
            return "other workers take part in the step before its update"
        return self.step.unsplittable

    @cached_property
    def planner(self) -> Planner:
        return Planner(self)

    @cached_property
    def accumulation(self) -> Accumulation:
        return Accumulation(self.piece, self.piece_for)

    def piece_for(self, part: Batch) -> Piece:
        """Returns `piece` or, if the step needs static sizes, its trace for that of `part`."""
        if self.signature.has_any_size:
            return self.piece
        return Executor.serving(self.step, part, self._of_other_sizes).piece

    @cached_property
    def update(self) -> Any:
        self.build_slots()
        return compile_update(self.piece)

    @property
    def gradient_bytes(self) -> int:
        return size_of(self.piece.weights)

    @property
    def safety_bytes(self) -> int:
        """The most that guarding adds to the stock step: gradients, their sums and a snapshot."""
        return 2 * self.gradient_bytes + size_of(self.whole_piece.written)

    def needs_slots(self) -> bool:
        return not all(optimizers.is_built(call.optimizer) for call in self.piece.calls)

    def build_slots(self) -> None:
        for call in self.piece.calls:
            optimizers.build(call.optimizer, call.variables)
        if self.piece.weighing.holds_constant_scale:
            del self.piece

    def run(self, batch: Batch, pieces: int) -> Any:
        """Makes one update from `batch`, and returns the step's outputs."""
        # Peers match their collectives by name, so all must call the update in the same way.
        may_have_split = self.step.has_peers and not self.waits_for_peers
        if pieces > 1 or (may_have_split and self.piece.ends_with_updates):
            return self._compute_then_update(batch, pieces)
        if fixed := self._fixed.pop(batch.shapes, None):
            outputs = fixed(batch)
            self._fixed[batch.shapes] = fixed  # Only now: after a failure, its constants can go.
            return outputs
        if not self.step.eager:
            return self._transaction(batch)
        snapshot = Snapshot()
        with snapshot.restored_on_error(), snapshot.growing(self.step.optimizers):
            return self.stock(batch)

    @cached_property
    def _transaction(self) -> Transaction:
        piece = self.whole_piece
        return Transaction(piece, self.update if piece.calls else None)

    def fix_shapes(self, batch: Batch) -> None:
        """Traces the step once more, for whole batches like this one. Later calls do nothing.

        Without XLA, an unknown batch size costs a recurrent model about a tenth of its speed.
        """
        if self._has_fixed_shapes or self.step.eager or self.step.jit_compile or self.has_peers:
            return
        self._has_fixed_shapes = True
        general, exact = self.whole_piece, batch.signature(any_size=False)
        if self.signature.has_any_size and general.calls and not general.has_random_kernels:
            piece = Piece(self.step, exact, self._usual_size, None, hold_updates=True)
            self._fixed[batch.shapes] = Transaction(piece, self.update)

    def release(self) -> None:
        for fixed in self._fixed.values():
            fixed.release()
        if "_transaction" in vars(self):
            self._transaction.release()

    def _compute_then_update(self, batch: Batch, count: int) -> Any:
        update = self.update if self.piece.calls else None
        gradients, outputs = self.gradients(batch, count)
        if update:
            # Keras 2's SGD multiplies its slots by zero, which would fold into a copy of each.
            with cut_short_on_shortage(), without_constant_folding():
                update(gradients)
        return outputs

    def gradients(self, batch: Batch, count: int) -> tuple[list[Any], Any]:
        """Does all of a step but its update."""
        with Snapshot(self.piece.written).restored_on_error():
            if count == 1:
                return self.piece(batch.tensors, piece_weights())
            return self.accumulation(
                batch, count, summed=self.summed, summed_outputs=self.summed_outputs or ()
            )

    def stock(self, batch: Batch) -> Any:
        """Runs the step as it was written, with nothing to fall back on."""
        if not self.step.eager:
            return self._in_place(batch.tensors, piece_weights()).outputs
        with self.step.surroundings():
            return self.step.function(batch.data)

    def rehearse_stock(self, batch: Batch) -> None:
        """Needs what the stock step needs before its update, and leaves no trace."""
        with Snapshot(self.piece.written).restored():
            self._rehearsal(batch.tensors, piece_weights())

    @cached_property
    def _rehearsal(self) -> Any:
        piece = self.piece

        def drop_gradients(tensors: list[Any], weights: tf.Tensor) -> list[tf.Tensor]:
            parts = tf.nest.flatten(piece(tensors, weights).gradients, expand_composites=True)
            return [tf.reduce_sum(part) for part in parts if part is not None]

        return piece.compile(drop_gradients, self.signature.specs, WEIGHTS_SPEC, xla=True)
