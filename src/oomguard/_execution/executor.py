"""Running a batch by a plan. Nothing here chooses one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import pairwise

import tensorflow as tf

from oomguard._compat.keras import optimizers
from oomguard._execution.batch import Batch
from oomguard._execution.deferral import overtakes
from oomguard._execution.interrupts import uninterrupted
from oomguard._execution.microbatch.finite import is_healthy, refuse_if_split_is_to_blame
from oomguard._execution.offload.slots import is_on_host
from oomguard._execution.predictions import find_batch_axes
from oomguard._execution.rewrites import Rewrites
from oomguard._execution.rewriting import RewriteError, rewriting
from oomguard._execution.rollback import Snapshot, size_of
from oomguard._execution.step import Step
from oomguard._execution.trace import StepResult, TracedStep, Updates
from oomguard._execution.traces import Traces, traces_for
from oomguard._execution.transaction import Transaction
from oomguard._execution.update import cut_short_on_oom
from oomguard._execution.updater import Updater
from oomguard._footprint.peak import FunctionSizer
from oomguard._ir.program import LOOPS
from oomguard._planning.calibration import Calibration
from oomguard._planning.plan import Plan, Rewrite
from oomguard._planning.pool import NEGLIGIBLE_SHARE
from oomguard._types import AnyTensor, ConcreteFunction, Nest, Shape


class Executor:
    """Runs one step on batches of one signature, and keeps what is known of its memory.

    An attempt that fails either changes nothing or raises `UpdateCutShortError`.
    """

    def __init__(self, traces: Traces) -> None:
        self.traces, self.step = traces, traces.step
        self.sizer, self.calibration = FunctionSizer(self.step.jit_compile), Calibration()
        self.updater = Updater(traces)
        self._has_fixed_shapes = self._is_deferral_checked = False
        self.rewrites = Rewrites(traces, self.sizer, self.updater)
        self._batch_axes: list[int] | None = None

    def run(self, plan: Plan, batch: Batch) -> Nest:
        """Makes one update from `batch`, and returns the step's outputs."""
        traces = self.traces
        if plan.tile:
            with rewriting(Rewrite.TILES):
                return StepResult(*self.rewrites.tiler(batch)(batch.components, plan.tile)).outputs
        if not plan.guarded:
            with cut_short_on_oom():
                return self._run_as_written(batch)
        if plan.partitioned and not traces.whole.calls:  # Any updates are among its stages.
            return self.rewrites.splitter(plan, batch).outputs
        # Peers match their collectives by name, so all must call the update in the same way.
        peers_may_split = self.step.has_peers and not traces.waits_for_peers
        if plan.micro_batch_size < batch.size or (peers_may_split and traces.can_defer):
            return self._then_update(traces.deferred, partial(self.compute, plan, batch), plan)
        if plan.recompute or plan.offload:
            compute = partial(self.rewrites.trace_for(plan, batch), batch.tensors)
            return self._then_update(traces.whole, compute, plan)
        if fixed := self.updater.fixed.pop(batch.shapes, None):
            outputs = fixed(batch)
            # Only now: after a failure, its constants can go.
            self.updater.fixed[batch.shapes] = fixed
            return outputs
        if not self.step.eager:
            return self.updater.transaction(batch)
        snapshot = Snapshot()
        with snapshot.restored_on_error(), snapshot.growing(self.step.optimizers):
            return self._run_as_written(batch)

    def batch_axes(self, inputs: Sequence[Sequence[Shape]]) -> list[int]:
        """Returns what `find_batch_axes` does, or nothing if the step has no graph to show it."""
        if self._batch_axes is None:
            self._batch_axes = []
            if not self.step.eager and self.traces.signature.has_any_size:
                with suppress(Exception):  # Keras' own choice, the first axis, is left.
                    self._batch_axes = find_batch_axes(self.traces.whole.function, inputs)
        return self._batch_axes

    def run_part(self, plan: Plan, part: Batch, batch: Batch) -> Nest:
        """Makes an update from one micro-batch of `batch` alone, with no accumulation."""
        self.traces.journal.clear()
        if plan.guarded:
            trace = self.traces.whole
            before = Snapshot(trace.written)
            with before.restored_on_error():
                result = trace(part.tensors)
            if is_healthy(trace, result):
                return self._then_update(trace, lambda: result, plan)
            before.restore()
            starts = range(0, batch.size, plan.micro_batch_size)
            refuse_if_split_is_to_blame(self.traces, batch, list(pairwise([*starts, batch.size])))
        return self.run(plan, part)

    def compute(self, plan: Plan, batch: Batch) -> StepResult:
        """Does all of a step but its update."""
        if plan.micro_batch_size < batch.size:
            return self.rewrites.splitter(plan, batch)
        with Snapshot(self.traces.deferred.written).restored_on_error():
            return self.traces.deferred(batch.tensors)

    def dry_run_unguarded(self, batch: Batch) -> None:
        """Takes the memory that the unguarded step takes before its update, and changes nothing."""
        if trace := self.traces.before_update:
            with Snapshot(trace.written).restored():
                self._without_gradients(batch.tensors)

    def build_slots(self, *, on_host: bool = False) -> bool:
        """Allocates the optimizers' slots. Returns whether the step must now be traced again."""
        trace = self.traces.with_calls
        self.updater.build_slots(on_host=on_host)
        if trace.holds_constant_scale:
            # The loss scale has only now become a variable, so the step must be traced again.
            self._forget(all_traces=True)
        return trace.holds_constant_scale

    def stops_deferring(self) -> bool:
        """Returns whether the update has just turned out to need its place within the step."""
        traces = self.traces
        is_deferred = traces.deferred.calls and traces.can_defer and not self.step.local_replicas
        if self._is_deferral_checked or not is_deferred:
            return False
        self._is_deferral_checked = True
        if overtakes(traces.deferred, self.updater.function):
            traces.can_defer = False
            self._forget(all_traces=False)
        return not traces.can_defer

    def variables(self) -> list[tf.Variable]:
        """Returns the step's and its optimizers', unless a strategy has copied them."""
        if self.step.local_replicas or self.step.eager:
            return []
        state = [it for optimizer in self.step.optimizers for it in optimizers.state_of(optimizer)]
        used = map(optimizers.raw, self.traces.deferred.function.variables)
        return list({id(variable): variable for variable in (*used, *state)}.values())

    def bytes_on_device(self) -> int:
        """Returns the size of those of its `variables` that do not lie on the host."""
        return size_of([it for it in self.variables() if not is_on_host(it, self.step.device)])

    def fix_shapes(self, plan: Plan, batch: Batch, budget: int) -> None:
        """Traces the step once more, for batches of this shape. Later calls do nothing.

        Without XLA, an unknown batch size costs a recurrent model up to a fifth of its speed, since
        each step in time works out its shapes. Micro-batches of other models gain too little.
        """
        step, traces, is_split = self.step, self.traces, plan.micro_batch_size < batch.size
        if not plan.guarded or plan.recompute or plan.offload:
            return
        if self._has_fixed_shapes or step.eager or step.jit_compile or traces.has_peers:
            return
        has_loops = not traces.whole.operation_types.isdisjoint(LOOPS)
        if is_split and (traces.whole.has_outside_effects or not (plan.partitioned and has_loops)):
            return
        self._has_fixed_shapes = True
        general, exact = traces.whole, batch.signature(any_size=False)
        is_general = traces.signature.has_any_size and batch.is_dense
        if not (is_general and general.calls) or general.has_random_kernels:
            return
        if not traces.would_trace_alike(batch.size):
            return  # Keras goes on with the trace that it has, whatever Python would do now.
        trace = TracedStep(step, exact, traces.usual_size, None, traces.journal, Updates.DEFERRED)
        if is_split:
            self.rewrites.splitter.fix_shapes(trace, batch, int(budget * NEGLIGIBLE_SHARE))
        else:
            self.updater.fixed[batch.shapes] = Transaction(trace, self.updater.function)

    def _then_update(
        self, trace: TracedStep, compute: Callable[[], StepResult], plan: Plan
    ) -> Nest:
        """Runs `compute`, and then the update that `trace` deferred: both, or neither."""
        before = Snapshot(trace.written)
        with ExitStack() as committed:
            with before.restored_on_error():
                result = compute()
                committed.enter_context(uninterrupted())
            try:
                if trace.calls:
                    self.updater(result.gradients, plan.offload)
            except RewriteError:  # It comes before the update's first write.
                before.restore()
                raise
        return result.outputs

    def _forget(self, *, all_traces: bool) -> None:
        self.traces.forget(all_traces=all_traces)
        vars(self.rewrites).pop("splitter", None)

    def _run_as_written(self, batch: Batch) -> Nest:
        if not self.step.eager:
            return self.traces.as_written(batch.tensors).outputs
        with self.step.surroundings():
            return self.step.function(batch.data)

    @cached_property
    def _without_gradients(self) -> ConcreteFunction:
        trace = self.traces.before_update
        assert trace

        def drop_gradients(tensors: list[AnyTensor]) -> list[tf.Tensor]:
            parts = tf.nest.flatten(trace(tensors).gradients, expand_composites=True)
            return [tf.reduce_sum(part) for part in parts if part is not None]

        return trace.compile(drop_gradients, trace.signature.specs, xla=True)


def executor_for(step: Step, batch: Batch, known: list[Executor]) -> Executor:
    """Returns an executor for `batch`. A new one replaces those in `known` that it covers."""
    known[:] = [executor for executor in known if not executor.updater.is_outdated]
    traces = traces_for(step, batch, [executor.traces for executor in known])
    for executor in known:
        if executor.traces is traces:
            return executor
    if not (known and traces.depends_on_open_size):
        known[:] = [old for old in known if not traces.signature.admits(old.traces.signature)]
    known.append(Executor(traces))
    return known[-1]
