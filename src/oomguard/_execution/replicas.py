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
from oomguard._compat.tensorflow.variables import InitialisedByStepError
from oomguard._devices.memory import measure
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._diagnosis.result import Diagnosis
from oomguard._execution.batch import Batch
from oomguard._execution.deferral import ends_with_updates, overtakes
from oomguard._execution.executor import Executor
from oomguard._execution.guard import GuardedStep
from oomguard._execution.monitor import Monitor
from oomguard._execution.offload.streaming import TracedUpdate
from oomguard._execution.replicated_update import ReplicatedUpdate
from oomguard._execution.rewriting import RewriteError
from oomguard._execution.rollback import Snapshot
from oomguard._execution.step import Step
from oomguard._execution.stop import stop_run
from oomguard._execution.trace import TRACING, StepResult, TracedStep
from oomguard._images.scaling import Scaling
from oomguard._messages import caveat
from oomguard._planning.plan import Offload, Plan
from oomguard._policy import Policy
from oomguard._runtime.host_buffers import HOST_BUFFERS
from oomguard._types import Function, Nest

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
    offload: Offload


class _Counts(NamedTuple):
    """How many replicas, or workers, each of these is true of, over the whole cluster."""

    out_of_memory: int
    other_errors: int
    offloading: int
    moved_slots: int


class _Replica(GuardedStep):
    def _run_as_one_update(self, executor: Executor, plan: Plan, batch: Batch) -> _Share:
        trace = executor.traces.deferred
        before = Snapshot(trace.written)
        return _Share(trace, executor.compute(plan, batch), before, plan.offload)

    def where_slots_start(self, batch: Batch) -> bool:
        """Returns whether its slots start on the host, or stops if they have no place at all."""
        executor = self.executor_for(batch)
        on_host = self.residence.starts_on_host(executor, self._budget())
        if not on_host and executor.updater.unbuilt_bytes() > self._budget():
            self.choose(executor, batch)
        return on_host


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
        self._update: ReplicatedUpdate | None = None
        self._is_plain_outdated = False  # Whether the other workers have yet to hear of a move.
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

        shares, agreed = self._on_every_replica(lambda it, batch: it(batch, variant), local)
        if shares[0].trace.calls:
            self._apply(shares, agreed)
        self.running_outputs = shares[0].trace.running_outputs
        return [share.result.outputs for share in shares]

    @property
    def graph(self) -> tf.Graph:
        return self._replicas[0].graph

    def release(self) -> None:
        HOST_BUFFERS.release()

    def _step_of(self, index: int, device: str) -> Step:
        @contextmanager
        def surroundings() -> Iterator[None]:
            with lone_replica(self._strategy, index), self._step.surroundings():
                yield

        return dataclasses.replace(
            self._step,
            device=device,
            local_replicas=len(self._strategy.extended.worker_devices),
            replica=index,
            shared_update=self._update_through_the_host,
            has_peers=True,
            surroundings=surroundings,
        )

    def _prepare(self, local: Sequence[Nest]) -> bool:
        """Builds the slots and returns true, or says why the step cannot be guarded."""
        batches = [Batch(data) for data in local]
        if reason := self._why_unguardable(batches):
            self.reporter.event("unguarded", reason=reason)
            return False
        # Creating a mirrored variable is a collective too, so all need room before any starts.
        on_host, _ = self._on_every_replica(_Replica.where_slots_start, batches)
        executors = [it.executor_for(b) for it, b in zip(self._replicas, batches, strict=True)]
        with self._strategy.scope():
            for executor in executors:
                executor.build_slots(on_host=any(on_host))
        traces = [executor.traces.deferred for executor in executors]
        if traces[0].calls:
            self._update = ReplicatedUpdate(self._strategy, traces[0])
            if any(overtakes(trace, self._update.plain) for trace in traces):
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
        except InitialisedByStepError as error:
            return str(error)
        except NeedsPeersError:
            return "replicas exchange values within the step, as synchronised BatchNorm does"
        trace = first.traces.deferred
        if trace.updates_by_itself or not ends_with_updates(trace):
            return _GOES_ON
        return None

    def _on_every_replica(
        self, work: Callable[[_Replica, Any], Any], inputs: Sequence[Any]
    ) -> tuple[list[Any], _Counts]:
        """Returns each replica's result if all, on every worker, succeed. Otherwise all raise."""

        def on_its_device(replica: _Replica, given: Any) -> Any:
            with tf.device(replica.step.device):
                return work(replica, given)

        with ThreadPoolExecutor(self._side_by_side) as threads:
            runs = [
                threads.submit(on_its_device, *p) for p in zip(self._replicas, inputs, strict=True)
            ]
        errors = [error for run in runs if (error := run.exception())]
        results = [run.result() for run in runs if not run.exception()]
        shares = [result for result in results if isinstance(result, _Share)]
        counts = self._count_everywhere(errors, shares)
        if counts.out_of_memory or counts.other_errors:
            for share in shares:
                share.before.restore()
            self._raise(errors, bool(counts.other_errors))
        return results, counts

    @cached_property
    def _side_by_side(self) -> int:
        """How many replicas run at once. Those that share one limited pool take turns with it."""
        device = self._replicas[0].step.device
        return 1 if "CPU" in device and measure(device).limit else len(self._replicas)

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

    def _count_everywhere(self, errors: list[BaseException], shares: list[_Share]) -> _Counts:
        out_of_memory = sum(map(is_out_of_memory, errors))
        offloading = sum(bool(share.offload) for share in shares)
        have_moved = bool(self._update and self._update.has_moved) or self._is_plain_outdated
        counts = [out_of_memory, len(errors) - out_of_memory, offloading, have_moved]
        if self._strategy.num_replicas_in_sync > len(self._replicas):
            counts = self._sum_over_workers(tf.constant(list(map(float, counts)))).numpy()
        return _Counts(*map(int, counts))

    @cached_property
    def _sum_over_workers(self) -> Function:
        def total(values: tf.Tensor) -> tf.Tensor:
            shared = per_replica([tf.identity(values) for _ in self._replicas])
            return self._strategy.reduce("SUM", shared, axis=None)

        return tf.function(total, autograph=False)

    def _update_through_the_host(self) -> TracedUpdate:
        with TRACING:
            assert self._update, "Offload is off until the slots are built."
            if self._update.has_moved:
                self._update, self._is_plain_outdated = self._update.afresh(), True
            return self._update.through_the_host

    def _apply(self, shares: list[_Share], agreed: _Counts) -> None:
        assert self._update
        if agreed.moved_slots:
            self._update, self._is_plain_outdated = self._update.afresh(), False
        gradients = [share.result.gradients for share in shares]
        try:
            if agreed.offloading:
                update = self._update.with_offload(gradients, [it.offload for it in shares])
                self.reporter.report.failed_allocations += update.failures
                if update.draws_afresh:
                    self.reporter.caveats(caveat("random-draws"))
            else:
                self._update.plain(gradients)
        except RewriteError as error:  # It comes before the update's first write.
            for share in shares:
                share.before.restore()
            raise error.cause from None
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
