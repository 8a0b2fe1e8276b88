"""What each part of a traced step costs, for the planner's memory model."""

from functools import cached_property

import tensorflow as tf

from oomguard._compat.keras import optimizers
from oomguard._devices.host import host_memory
from oomguard._devices.memory import measure
from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.rollback import size_of
from oomguard._execution.trace import TRACING
from oomguard._execution.update import trace_update
from oomguard._footprint.dry_run import hollow_variables
from oomguard._footprint.peak import FunctionSizer, update_may_matter
from oomguard._planning.memory import Costs, StepPeak
from oomguard._planning.plan import Plan
from oomguard._planning.recompute.scheduler import Scheduler
from oomguard._types import Shape

# XLA makes copies that the graph does not show, and estimates for it often run a fifth low.
_XLA_UNCERTAINTY = 1.25
# The kernel ends a process that runs out of host memory, so checkpoints leave it plenty.
_SHARE_OF_HOST = 1 / 2


class StepCosts(Costs):
    """The costs of running `batch`, whose images are at `scale`, with `budget` bytes free.

    Args:
        can_rebuild: Whether smaller images may give the model fewer weights.
        may_offload: Whether checkpoints may be kept in host memory.
    """

    def __init__(
        self,
        executor: Executor,
        batch: Batch,
        scale: float,
        budget: int,
        can_rebuild: bool,
        may_offload: bool,
    ) -> None:
        self._may_offload = may_offload
        self._executor, self._batch, self._trace = executor, batch, executor.traces.deferred
        self._scale, self._budget, self._can_rebuild = scale, budget, can_rebuild
        self._gradients = size_of(self._trace.weights)
        # The gradients, their sums, and the earlier values of the variables that the step writes.
        self.guard_overhead = 2 * self._gradients + size_of(executor.traces.whole.written)
        self._unbuilt = [
            call for call in self._trace.calls if not optimizers.is_built(call.optimizer)
        ]

    def variables(self, plan: Plan) -> int | None:
        if plan.scale != self._scale and self._can_rebuild:
            return None
        return self._slots_and_update[0]

    def update(self, plan: Plan) -> int | None:
        if plan.scale != self._scale and self._can_rebuild:
            return None
        return self._slots_and_update[1]

    def freed_early(self, plan: Plan) -> int:
        return self._gradients - max((size_of([it]) for it in self._trace.weights), default=0)

    def step(self, plan: Plan) -> StepPeak | None:
        executor, trace, batch, size = (
            self._executor,
            self._trace,
            self._batch,
            plan.micro_batch_size,
        )
        if trace.function is None:
            return None
        if plan.recompute:
            beside = self.beside_schedule(plan)
            return StepPeak(plan.recompute.peak + beside, plan.recompute.pool + beside)
        is_split, xla = size < batch.size, executor.step.jit_compile
        if is_split and plan.accumulate:
            # XLA hands over all its gradients at once; otherwise each is added as it appears.
            function = trace.function if xla else executor.accumulation.adder(trace)
            held = self._dense_gradients + size_of(trace.written)
        else:
            function, held = executor.traces.whole.function, size_of(executor.traces.whole.written)
        # Micro-batches run so often that some will meet a bad overlap of the CPU's threads.
        memory = executor.sizer.memory_of(function, cautious=is_split)
        live, pool = memory.peak_and_pool(executor.argument_shapes(plan, batch))

        if "CPU" in executor.step.device:  # The batch is in use on the device already.
            held -= batch.bytes * size // max(batch.size, 1)
        correction = executor.calibration.correction
        live, pool = (max(part + held, 1) for part in (live, pool))
        live = round(live * (correction or 1))
        # XLA's largest tensor is nearly all of the peak, so what corrects one corrects the other.
        pool = round(pool * (correction or 1)) if xla else min(pool, 2 * live)
        if plan.scale != self._scale:
            # All but the gradients goes with the images' area.
            activations = max(live - self._gradients, 0)
            live, pool = live - round(activations * (1 - (plan.scale / self._scale) ** 2)), 0
        return StepPeak(live, pool, _XLA_UNCERTAINTY if xla and is_split and not correction else 1)

    def scheduler(self, plan: Plan) -> Scheduler | None:
        executor, batch = self._executor, self._batch
        # A schedule belongs to one trace, and a step with static sizes has one for each size.
        is_uneven = batch.size % plan.micro_batch_size or not plan.accumulate
        if is_uneven and not executor.traces.signature.has_any_size:
            return None
        recomputation = executor.recomputation(executor.trace_for(plan, batch))
        if not recomputation.graph.can_be_cut:
            return None
        return recomputation.scheduler(executor.argument_shapes(plan, batch))

    def beside_schedule(self, plan: Plan) -> int:
        batch, size = self._batch, plan.micro_batch_size
        held = size_of(self._executor.trace_for(plan, batch).written)
        if size < batch.size and plan.accumulate:
            held += self._dense_gradients
        if "CPU" not in self._executor.step.device:
            held += batch.bytes * size // max(batch.size, 1)
        return held

    @cached_property
    def checkpoint_budget(self) -> int:  # type: ignore[override]
        step = self._executor.step
        device = measure(step.device)
        # Unless it is capped, the CPU's allocator takes from the host's memory itself.
        if not self._may_offload or (device.limit is None and "CPU" in device.device):
            return 0
        return int(host_memory().available * _SHARE_OF_HOST / (step.local_replicas or 1))

    @cached_property
    def _slots_and_update(self) -> tuple[int, int | None]:
        """Slots that do not exist yet are built with no storage, so that the plan comes first."""
        step = self._executor.step
        if step.eager or not self._unbuilt:
            return 0, self._size_update(self._executor.sizer)
        with TRACING, hollow_variables(*(call.optimizer for call in self._unbuilt)) as run:
            for call in self._unbuilt:
                run.build_slots(call.optimizer, call.variables)
            # A strategy has made each variable once for each of its replicas.
            copies = step.local_replicas or 1
            return size_of(run.variables) // copies, self._size_update(
                FunctionSizer(step.jit_compile)
            )

    def _size_update(self, sizer: FunctionSizer) -> int | None:
        executor = self._executor
        if not self._trace.calls:
            return 0
        if executor.step.local_replicas:
            # Tracing a reduction in one worker alone would put its collectives out of step.
            return 2 * self._dense_gradients  # The replica's own, and the reduced ones.
        if executor.step.eager or executor.traces.has_peers:
            return None
        if not update_may_matter(self._gradients, self._budget):
            return self._dense_gradients
        update = trace_update(self._trace) if self._unbuilt else executor.update
        return sizer.memory_of(update).peak(self._gradient_shapes())

    @property
    def _dense_gradients(self) -> int:
        return size_of([s for s in self._trace.gradient_specs if isinstance(s, tf.TensorSpec)])

    def _gradient_shapes(self) -> list[Shape]:
        # A sparse gradient has a row for each lookup, and the batch's integers bound those.
        integers = [part for part in self._batch.components if part.dtype.is_integer]
        lookups = max((part.shape.num_elements() for part in integers), default=self._batch.size)
        shapes: list[Shape] = []
        for spec, weight in zip(self._trace.gradient_specs, self._trace.weights, strict=True):
            is_sparse = isinstance(spec, tf.IndexedSlicesSpec)
            shapes += (
                [(lookups, *weight.shape[1:]), (lookups,)] if is_sparse else [tuple(weight.shape)]
            )
        return shapes
