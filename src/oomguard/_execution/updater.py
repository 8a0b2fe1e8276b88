"""A step's optimizer slots, and the traces that refer to them, which a move makes stale."""

import operator
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property

import tensorflow as tf

from oomguard._compat.keras import optimizers
from oomguard._compat.keras.optimizers import ApplyCall
from oomguard._compat.tensorflow.functions import without_grappler
from oomguard._compat.tensorflow.replicas import copies_of
from oomguard._execution.averaging import Averaging
from oomguard._execution.interrupts import uninterrupted
from oomguard._execution.offload.slots import is_on_host, place, slots_created_on_host, slots_of
from oomguard._execution.offload.streaming import StreamedUpdate, TracedUpdate
from oomguard._execution.offload.weights import Weights
from oomguard._execution.rollback import size_of
from oomguard._execution.trace import TRACING
from oomguard._execution.traces import Traces
from oomguard._execution.transaction import Transaction
from oomguard._execution.update import cut_short_on_oom
from oomguard._footprint.dry_run import hollow_variables
from oomguard._ir.program import Node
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
        self._have_slots_moved = False
        self._unbuilt_bytes: int | None = None

    def __call__(self, gradients: list[Gradient], offload: Offload) -> None:
        update = self._streaming(offload) if offload else self.function
        # Keras 2's SGD multiplies its slots by zero, which would fold into a copy of each.
        with cut_short_on_oom(), without_grappler("constant_folding"):
            if self.averaging:
                self.averaging(gradients)
            update(gradients)
        self.failures += update.failures if offload else 0

    def within_step(
        self, offload: Offload, node: Node, operands: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Runs an `Update` node. The step's own rollback undoes it, if anything fails."""
        trace, call = self._traces.with_calls, node.attributes["call"]
        gradients = [it for it in operands if it.dtype != tf.resource]
        update = self._streaming(offload, call)
        update(gradients if trace.gradient_specs_of(call) else [])
        self.failures += update.failures
        return []

    @property
    def draws_afresh(self) -> bool:
        return any(update.draws_afresh for update in self._streamed.values())

    @property
    def is_outdated(self) -> bool:
        """Whether a variable that the step's own traces use has changed its device."""
        return self.weights.have_moved or (self._have_slots_moved and self._traces.goes_on)

    @property
    def weights(self) -> Weights:
        step = self._step
        trace = None if step.eager or step.local_replicas else self._traces.with_calls
        if self._weights.trace is not trace:
            self._weights = Weights(trace, step.device)
        return self._weights

    @cached_property
    def function(self) -> ConcreteFunction:
        """A function of the flat gradients. Tracing it allocates the optimizer's slots."""
        self.build_slots()
        self.forget_moved_slots()
        return self.trace_afresh()

    def trace_afresh(self, call: int | None = None) -> ConcreteFunction:
        """Returns a function of the gradients that makes all the deferred calls, or one `call`."""
        trace = self._traces.with_calls
        if call is not None:
            return trace.compile(
                lambda it: trace.apply_one(call, it), trace.gradient_specs_of(call), xla=True
            )
        averaged, specs = bool(self.averaging), self.gradient_specs
        return trace.compile(lambda it: trace.apply(it, averaged=averaged), specs, xla=True)

    @cached_property
    def averaging(self) -> Averaging | None:
        """Horovod's all-reduces, unless ranks meet within the step and it runs as one function."""
        traces = self._traces
        is_apart = not traces.waits_for_peers and any(it.average for it in traces.with_calls.calls)
        return Averaging(traces.with_calls) if is_apart else None

    @property
    def gradient_specs(self) -> list[tf.TypeSpec]:
        """Those of `function`'s argument."""
        return self.averaging.specs if self.averaging else self._traces.with_calls.gradient_specs

    @cached_property
    def transaction(self) -> Transaction:
        """The whole step with its update, for batches of any size."""
        whole = self._traces.whole
        return Transaction(whole, self.function if whole.calls else None)

    def build_slots(self, *, on_host: bool = False) -> None:
        with slots_created_on_host(self._step.device) if on_host else nullcontext():
            for call in self._traces.with_calls.calls:
                optimizers.build(call.optimizer, call.variables)
        self._unbuilt_bytes = 0

    @property
    def unbuilt(self) -> list[ApplyCall]:
        """The calls whose optimizer has no slots yet."""
        return [it for it in self._traces.with_calls.calls if not optimizers.is_built(it.optimizer)]

    def unbuilt_bytes(self) -> int:
        """Returns what the missing slots will take on one device."""
        with TRACING:  # While another replica has hollow slots, the optimizer seems built.
            # Only once: under a strategy this counts collectives, which workers must do alike.
            if self._unbuilt_bytes is None or not self.unbuilt:
                with self.hollow_slots() as hollow:
                    self._unbuilt_bytes = size_of(hollow)
            return self._unbuilt_bytes

    @contextmanager
    def hollow_slots(self) -> Iterator[list[tf.Variable]]:
        """Builds the missing slots with no storage, for the block alone, and yields them."""
        if self._step.eager or not (unbuilt := self.unbuilt):
            yield []
            return
        with TRACING, hollow_variables(*(call.optimizer for call in unbuilt)) as run:
            for call in unbuilt:
                run.build_slots(call.optimizer, call.variables)
            yield run.variables

    def slots(self) -> list[tf.Variable]:
        """Returns those that offload may move. Under a strategy, they are this replica's copies."""
        step = self._step
        return (
            []
            if step.eager
            else [copies_of([it])[step.replica] for it in slots_of(step.optimizers)]
        )

    def bytes_on_host(self) -> int:
        return size_of([slot for slot in self.slots() if is_on_host(slot, self._step.device)])

    def place(self, offload: Offload) -> None:
        self.forget_moved_slots()
        with TRACING, uninterrupted():  # Another replica may be tracing the update of all.
            place(self.slots(), offload.slot_bytes, self._step.device)
            self.weights.place(offload.weight_bytes)
            self.forget_moved_slots()

    def forget_moved_slots(self) -> bool:
        """Returns whether any has changed its device, which outdates every trace that uses it."""
        handles = [slot.handle for slot in self.slots()]
        if have_moved := any(map(operator.is_not, handles, self._slot_handles)):
            self._have_slots_moved = True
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

    def _streaming(self, offload: Offload, call: int | None = None) -> StreamedUpdate:
        kind = offload.fetch_ahead, offload.row_bytes, offload.weight_bytes, call
        if kind not in self._streamed:
            function = self.function if call is None else self.trace_afresh(call)
            update = TracedUpdate(function, self.slots(), self._step.jit_compile)
            weights = self.weights.on_host()
            self._streamed[kind] = StreamedUpdate(update, self._step.device, offload, weights)
        return self._streamed[kind]
