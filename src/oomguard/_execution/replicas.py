"""Guarding a step under a `tf.distribute` strategy.

A replica that fails before a collective hangs its peers for good. So each replica computes its
gradients alone, in micro-batches that suit its own memory, and all meet once, for the update.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from oomguard._compat.tensorflow import functions
from oomguard._compat.tensorflow.replicas import NeedsPeersError, lone_replica, per_replica
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._diagnosis.result import Diagnosis
from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.guard import GuardedStep
from oomguard._execution.monitor import Monitor
from oomguard._execution.rollback import Snapshot
from oomguard._execution.step import Step
from oomguard._execution.stop import stop_run
from oomguard._execution.trace import StepResult, TracedStep
from oomguard._images.scaling import Scaling
from oomguard._planning.plan import Plan
from oomguard._policy import Policy
from oomguard._types import ConcreteFunction, Function, Gradient, Nest

_SPLITTABLE = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)
_GOES_ON = "the step goes on after an update, so replicas meet within it"


def why_unguardable_under(strategy: tf.distribute.Strategy) -> str | None:
    if isinstance(strategy, _SPLITTABLE):
        return None
    return f"batches cannot be split safely under {type(strategy).__name__}"


class _Share(NamedTuple):
    """One replica's part of a step, short of the update."""

    trace: TracedStep
    result: StepResult
    before: Snapshot


class _Replica(GuardedStep):
    def _run_as_one_update(self, executor: Executor, plan: Plan, batch: Batch) -> _Share:
        trace = executor.traces.deferred
        before = Snapshot(trace.written)
        return _Share(trace, executor.compute(plan, batch), before)


class DistributedStep:
    """Takes a distributed batch, and returns the outputs of each of this worker's replicas.

    Attributes:
        running_outputs: For each flat output, whether it is a metric's result for one replica
            alone. None if the step runs unguarded, where every replica reads the metrics of all.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        step: Step,
        policy: Policy,
        monitor: Monitor,
        scaling: Scaling,
    ) -> None:
        self._strategy, self._step = strategy, step
        devices = strategy.extended.worker_devices
        self._replicas = [
            _Replica(self._step_of(index, device), policy, monitor, scaling)
            for index, device in enumerate(devices)
        ]
        for replica in self._replicas if len(devices) > 1 else ():
            spec = tf.DeviceSpec.from_string(replica.step.device)
            replica.reporter.replica = f"{spec.device_type} {spec.device_index}"
        self.reporter, self.stop = self._replicas[0].reporter, self._replicas[0].stop
        self.running_outputs: Sequence[bool] | None = None
        self._update: ConcreteFunction = None
        self._is_guarded: bool | None = None
        if not policy.accumulate and step.phase == "train":
            self.reporter.event("accumulate-ignored")

    def __call__(self, data: Nest, variant: Hashable = None) -> list[Nest]:
        local = self._strategy.experimental_local_results(data)
        if len(local) == 1:
            local *= len(self._replicas)
        if self._is_guarded is None:
            self._is_guarded = self._prepare(local)
        if not self._is_guarded:
            self.reporter.step += 1
            return list(self._strategy.experimental_local_results(self._unguarded(data)))

        shares = self._on_every_replica(lambda replica, batch: replica(batch, variant), local)
        if shares[0].trace.calls:
            self._apply(shares)
        self.running_outputs = shares[0].trace.running_outputs
        return [share.result.outputs for share in shares]

    @property
    def graph(self) -> tf.Graph:
        return self._replicas[0].graph

    def release(self) -> None:
        """Nothing is kept on the devices from one step to the next."""

    def _step_of(self, index: int, device: str) -> Step:
        @contextmanager
        def surroundings() -> Iterator[None]:
            with lone_replica(self._strategy, index), self._step.surroundings():
                yield

        return dataclasses.replace(
            self._step,
            device=device,
            local_replicas=len(self._strategy.extended.worker_devices),
            has_peers=True,
            surroundings=surroundings,
        )

    def _prepare(self, local: Sequence[Nest]) -> bool:
        """Builds the slots and returns true, or says why the step cannot be guarded."""
        batches = [Batch(data) for data in local]
        if reason := self._why_unguardable(batches):
            self.reporter.event("unguarded", reason=reason)
            return False
        # Creating a mirrored variable is a collective too, so all need a plan before any starts.
        self._on_every_replica(lambda it, batch: it.choose(it.executor_for(batch), batch), batches)
        replicas = list(zip(self._replicas, batches, strict=True))
        with self._strategy.scope():
            for replica, batch in replicas:
                replica.executor_for(batch).build_slots()
        traces = [it.executor_for(batch).traces.deferred for it, batch in replicas]
        if traces[0].calls:
            self._update = self._trace_update(traces[0])
            if any(trace.overtakes(self._update) for trace in traces):
                self.reporter.event("unguarded", reason=_GOES_ON)
                return False
        return True

    def _why_unguardable(self, batches: list[Batch]) -> str | None:
        if reason := why_unguardable_under(self._strategy):
            return reason
        if self._step.eager:
            return "an eager step cannot be split across replicas"
        try:
            first, *_ = [it.executor_for(b) for it, b in zip(self._replicas, batches, strict=True)]
            if first.traces.waits_for_peers:
                raise NeedsPeersError
        except NeedsPeersError:
            return "replicas exchange values within the step, as synchronised BatchNorm does"
        trace = first.traces.deferred
        if trace.updates_by_itself or not trace.ends_with_updates:
            return _GOES_ON
        return None

    def _on_every_replica(
        self, work: Callable[[_Replica, Any], Any], inputs: Sequence[Any]
    ) -> list[Any]:
        """Returns each replica's result if all, on every worker, succeed. Otherwise all raise."""

        def on_its_device(replica: _Replica, given: Any) -> Any:
            with tf.device(replica.step.device):
                return work(replica, given)

        with ThreadPoolExecutor(len(self._replicas)) as threads:
            runs = [
                threads.submit(on_its_device, *p) for p in zip(self._replicas, inputs, strict=True)
            ]
        errors = [error for run in runs if (error := run.exception())]
        out_of_memory, others = self._count_everywhere(errors)
        results = [run.result() for run in runs if not run.exception()]
        if out_of_memory or others:
            for share in results:
                if isinstance(share, _Share):
                    share.before.restore()
            self._raise(errors, bool(others))
        return results

    def _raise(self, errors: list[BaseException], is_other_error: bool) -> NoReturn:
        if errors:
            raise errors[0]
        if is_other_error:
            raise tf.errors.AbortedError(None, None, "Another worker's step failed. See its log.")
        diagnosis = Diagnosis(
            cause="unknown-oom",
            evidence=[
                "Another worker ran out of memory, and has no remedy left. This one did not."
            ],
            remedies=["Read that worker's error, which has the cause."],
        )
        stop_run(self.reporter, diagnosis)

    def _count_everywhere(self, errors: list[BaseException]) -> tuple[int, int]:
        """Returns how many replicas ran out of memory, and how many failed otherwise."""
        out_of_memory = sum(map(is_out_of_memory, errors))
        counts = [out_of_memory, len(errors) - out_of_memory]
        if self._strategy.num_replicas_in_sync > len(self._replicas):
            counts = self._sum_over_workers(tf.constant(counts, tf.float32)).numpy()
        return counts[0], counts[1]

    @cached_property
    def _sum_over_workers(self) -> Function:
        def total(values: tf.Tensor) -> tf.Tensor:
            shared = per_replica([tf.identity(values) for _ in self._replicas])
            return self._strategy.reduce("SUM", shared, axis=None)

        return tf.function(total, autograph=False)

    def _trace_update(self, trace: TracedStep) -> ConcreteFunction:
        """Workers match their collectives by the order of tracing, so each does this once."""

        def apply(gradients: list[Gradient]) -> None:
            # A reduction sends its result to the gradient's device, and an argument has none.
            trace.apply([tf.identity(gradient) for gradient in gradients])

        def update(gradients: list[Gradient]) -> None:
            with functions.one_variable_at_a_time():  # Replicas' updates merge in this thread.
                self._strategy.run(apply, (per_replica(gradients),))

        with self._strategy.scope():
            return trace.compile(update, [trace.gradient_specs] * len(self._replicas))

    def _apply(self, shares: list[_Share]) -> None:
        try:
            self._update([share.result.gradients for share in shares])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.reporter.report.failed_allocations += 1
            self.stop(error, weights_intact=False)

    @cached_property
    def _unguarded(self) -> Function:
        step = self._step

        def run(data: Nest) -> Any:
            function = functions.with_autograph(step.function) if step.autograph else step.function
            return self._strategy.run(function, (data,))

        return run if step.eager else tf.function(run, autograph=False, reduce_retracing=True)
