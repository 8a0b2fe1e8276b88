"""A step's optimizer slots, and the traces that refer to them, which a move makes stale."""

import operator
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import cached_property

import tensorflow as tf

from oomguard._compat.keras import optimizers
from oomguard._compat.tensorflow.functions import without_constant_folding
from oomguard._execution.interrupts import uninterrupted
from oomguard._execution.offload.slots import is_on_host, place, slots_created_on_host, slots_of
from oomguard._execution.offload.streaming import StreamedUpdate
from oomguard._execution.offload.weights import Weights
from oomguard._execution.rollback import size_of
from oomguard._execution.traces import Traces
from oomguard._execution.transaction import Transaction
from oomguard._execution.update import cut_short_on_oom, trace_update
from oomguard._planning.plan import Offload
from oomguard._types import ConcreteFunction, Gradient


class Updater:
    """Makes the update that `traces` deferred, wherever the slots are.

    Attributes:
        failures: The failed allocations from which its updates have recovered.
        fixed: The transactions that were traced for one shape of batch, by that shape.
    """

    def __init__(self, traces: Traces) -> None:
        self._traces, self._step = traces, traces.step
        self._weights, self.failures = Weights(None, self._step.device), 0
        self.fixed: dict[Hashable, Transaction] = {}
        self._streamed: dict[Hashable, StreamedUpdate] = {}
        self._slot_handles: list[tf.Tensor] = []

    def __call__(self, gradients: Sequence[Gradient], offload: Offload) -> None:
        update = self._streaming(offload) if offload else self.function
        # Keras 2's SGD multiplies its slots by zero, which would fold into a copy of each.
        with cut_short_on_oom(), without_constant_folding():
            update(gradients)
        self.failures += update.runner.failures if offload else 0

    @property
    def weights(self) -> Weights:
        step = self._step
        trace = None if step.eager or step.local_replicas else self._traces.deferred
        if self._weights.trace is not trace:
            self._weights = Weights(trace, step.device)
        return self._weights

    @cached_property
    def function(self) -> ConcreteFunction:
        """A function of the flat gradients. Tracing it allocates the optimizer's slots."""
        self.build_slots()
        self.forget_moved_slots()
        return trace_update(self._traces.deferred)

    @cached_property
    def transaction(self) -> Transaction:
        """The whole step with its update, for batches of any size."""
        whole = self._traces.whole
        return Transaction(whole, self.function if whole.calls else None)

    def build_slots(self, *, on_host: bool = False) -> None:
        with slots_created_on_host(self._step.device) if on_host else nullcontext():
            for call in self._traces.deferred.calls:
                optimizers.build(call.optimizer, call.variables)

    def slots(self) -> list[tf.Variable]:
        """Returns those that offload may move. A strategy's are copied to every replica."""
        step = self._step
        return [] if step.local_replicas or step.eager else slots_of(step.optimizers)

    def bytes_on_host(self) -> int:
        return size_of([slot for slot in self.slots() if is_on_host(slot, self._step.device)])

    def place(self, offload: Offload) -> None:
        self.forget_moved_slots()
        with uninterrupted():
            place(self.slots(), offload.slot_bytes, self._step.device)
            self.weights.place(offload.weight_bytes)
            self.forget_moved_slots()

    def forget_moved_slots(self) -> bool:
        """Returns whether any has changed its device, which outdates every trace that uses it."""
        handles = [slot.handle for slot in self.slots()]
        if have_moved := any(map(operator.is_not, handles, self._slot_handles)):
            self.fixed.clear()
            self._streamed.clear()
            for optimizer in self._step.optimizers:
                optimizers.forget_compiled_updates(optimizer)
            vars(self._traces).pop("as_written", None)
            for name in ("function", "transaction"):
                vars(self).pop(name, None)
        self._slot_handles = handles
        return have_moved

    def release(self) -> None:
        """Frees what is kept on the device from one step to the next."""
        for transaction in (*self.fixed.values(), vars(self).get("transaction")):
            if transaction:
                transaction.release()

    def _streaming(self, offload: Offload) -> StreamedUpdate:
        kind = offload.fetch_ahead, offload.row_bytes, offload.weight_bytes
        if kind not in self._streamed:
            how = self._step.device, self._step.jit_compile, offload, self.weights.on_host()
            self._streamed[kind] = StreamedUpdate(self.function, self.slots(), *how)
        return self._streamed[kind]
