"""Guarding a step under a `tf.distribute` strategy.

A replica that fails before a collective hangs its peers for good. So each replica computes its
gradients alone, in pieces that suit its own memory, and all meet once, for the update.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from oomguard._compat.tensorflow import functions
from oomguard._compat.tensorflow.replicas import NeedsPeersError, lone_replica, per_replica
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._diagnosis.result import Diagnosis
from oomguard._errors import OutOfMemoryError
from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.guard import GuardedStep
from oomguard._execution.monitor import Monitor
from oomguard._execution.rollback import Snapshot, size_of
from oomguard._execution.step import Step
from oomguard._execution.trace import Piece
from oomguard._images.scaling import Scaling
from oomguard._policy import Policy

_SPLITTABLE = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)
# Reducing and then applying a gradient takes up to about this many times its size.
_UPDATE_COPIES = 2


def can_guard(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, _SPLITTABLE)


class _Share(NamedTuple):
    """One replica's part of a step, short of the update."""

    piece: Piece
    gradients: list[Any]
    outputs: Any
    before: Snapshot


class _Replica(GuardedStep):
    def _run_as_one_update(self, program: Executor, batch: Batch, pieces: int) -> _Share:
        before = Snapshot(program.piece.written)
        return _Share(program.piece, *program.gradients(batch, pieces), before)


class DistributedStep:
    """Takes a distributed batch, and returns the outputs of each of this worker's replicas."""

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        step: Step,
        policy: Policy,
        monitor: Monitor,
        scaling: Scaling | None = None,
    ) -> None:
        self._strategy, self._step, self._report = strategy, step, monitor.report
        self._replicas = [
            _Replica(self._step_of(index, device), policy, monitor, scaling)
            for index, device in enumerate(strategy.extended.worker_devices)
        ]
        self.narrator = self._replicas[0].narrator
        self._update: Callable[[list[Any]], None] | None = None
        self._is_stock: bool | None = None
        if not policy.accumulate and step.phase == "train":
            self.narrator.say(
                "advice", "accumulate=False is ignored: replicas must update together"
            )

    def __call__(self, data: Any, variant: Hashable = None) -> list[Any]:
        local = self._strategy.experimental_local_results(data)
        if len(local) == 1:
            local *= len(self._replicas)
        if self._is_stock is None:
            self._is_stock = not self._prepare(local)
        if self._is_stock:
            self.narrator.finished += 1
            return list(self._strategy.experimental_local_results(self._stock(data)))

        shares = self._on_every_replica(lambda replica, batch: replica(batch, variant), local)
        if shares[0].piece.calls:
            self._apply(shares)
        return [share.outputs for share in shares]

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

        spec = tf.DeviceSpec.from_string(device)
        is_alone = len(self._strategy.extended.worker_devices) == 1
        return dataclasses.replace(
            self._step,
            device=device,
            replica=None if is_alone else f"{spec.device_type} {spec.device_index}",
            has_peers=True,
            surroundings=surroundings,
        )

    def _prepare(self, local: tuple[Any, ...]) -> bool:
        """Traces the step and builds the slots, or says why it cannot be split."""
        if not can_guard(self._strategy):
            self.narrator.recovery_is_off(
                f"batches cannot be split safely under {type(self._strategy).__name__}"
            )
            return False
        if self._step.eager:
            self.narrator.recovery_is_off("an eager step cannot be split across replicas")
            return False
        try:
            programs = [r.program_for(Batch(b)) for r, b in zip(self._replicas, local, strict=True)]
            if programs[0].waits_for_peers:
                raise NeedsPeersError
        except NeedsPeersError:
            self.narrator.recovery_is_off(
                "replicas exchange values within the step, as synchronised BatchNorm does"
            )
            return False
        piece = programs[0].piece
        if piece.updates_by_itself or not piece.ends_with_updates:
            self.narrator.recovery_is_off(
                "the step goes on after an update, so replicas meet within it"
            )
            return False

        # Creating a mirrored variable is a collective too, so all must have room before any starts.
        self._on_every_replica(
            lambda replica, program: replica.check_room_for_slots(program), programs
        )
        with self._strategy.scope():
            for program in programs:
                program.build_slots()
        self._on_every_replica(self._check_room_for_update, programs)
        return True

    @staticmethod
    def _check_room_for_update(replica: GuardedStep, program: Executor) -> None:
        dense = [spec for spec in program.piece.gradient_specs if isinstance(spec, tf.TensorSpec)]
        if _UPDATE_COPIES * size_of(dense) > replica.available():
            raise replica.narrator.stop(None, None, None)

    def _on_every_replica(self, work: Callable[[Any, Any], Any], inputs: Any) -> list[Any]:
        """Returns each replica's result if all, on every worker, succeed. Otherwise all raise."""

        def on_its_device(replica: _Replica, given: Any) -> Any:
            with tf.device(replica.step.device):
                return work(replica, given)

        with ThreadPoolExecutor(len(self._replicas)) as threads:
            runs = [
                threads.submit(on_its_device, *p) for p in zip(self._replicas, inputs, strict=True)
            ]
        errors = [error for run in runs if (error := run.exception())]
        shortages, others = self._count_everywhere(errors)
        if not (shortages or others):
            return [run.result() for run in runs]

        for run in runs:
            if not run.exception() and isinstance(share := run.result(), _Share):
                share.before.restore()
        if errors:
            raise errors[0]
        if others:
            raise tf.errors.AbortedError(None, None, "Another worker's step failed. See its log.")
        self.narrator.say("stop", "stopping, because another worker has no remedy left")
        diagnosis = Diagnosis(
            cause="unknown-oom",
            evidence=[
                "Another worker ran out of memory, and has no remedy left. This one did not."
            ],
            remedies=["Read that worker's error, which has the cause."],
        )
        raise OutOfMemoryError(diagnosis, self._report)

    def _count_everywhere(self, errors: list[BaseException]) -> tuple[int, int]:
        """Returns how many replicas ran out of memory, and how many failed otherwise."""
        shortages = sum(map(is_out_of_memory, errors))
        counts = [shortages, len(errors) - shortages]
        if self._strategy.num_replicas_in_sync > len(self._replicas):
            counts = self._sum_over_workers(tf.constant(counts, tf.float32)).numpy()
        return counts[0], counts[1]

    @cached_property
    def _sum_over_workers(self) -> Any:
        def total(values: tf.Tensor) -> tf.Tensor:
            shared = per_replica([tf.identity(values) for _ in self._replicas])
            return self._strategy.reduce("SUM", shared, axis=None)

        return tf.function(total, autograph=False)

    def _apply(self, shares: list[_Share]) -> None:
        piece = shares[0].piece

        def apply(gradients: list[Any]) -> None:
            # A reduction sends its result to the gradient's device, and an argument has none.
            piece.apply([tf.identity(gradient) for gradient in gradients])

        def update(gradients: list[Any]) -> None:
            with functions.one_variable_at_a_time():
                self._strategy.run(apply, (per_replica(gradients),))

        # Traced once: workers match their collectives by the order in which they were traced.
        if self._update is None:
            with self._strategy.scope():
                self._update = piece.compile(update, [piece.gradient_specs] * len(shares))
        try:
            self._update([share.gradients for share in shares])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._report.failed_allocations += 1
            raise self.narrator.stop(error, None, None, intact=False) from error

    @cached_property
    def _stock(self) -> Callable[[Any], Any]:
        step = self._step

        def run(data: Any) -> Any:
            function = functions.with_autograph(step.function) if step.autograph else step.function
            return self._strategy.run(function, (data,))

        return run if step.eager else tf.function(run, autograph=False, reduce_retracing=True)
