"""The loop that sees a batch through: plan it, run it, and plan again if memory runs out."""

import gc
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import tensorflow as tf

from oomguard._compat.keras.cudnn import has_other_padding
from oomguard._compat.tensorflow.variables import InitialisedByStepError
from oomguard._diagnosis.classify import is_out_of_memory, is_recoverable, may_hide_out_of_memory
from oomguard._errors import OutOfMemoryError
from oomguard._execution.adopted import Adopted, AdoptedPlans
from oomguard._execution.batch import Batch
from oomguard._execution.chunking import looped_by
from oomguard._execution.collector import collector_paused
from oomguard._execution.costs import Host
from oomguard._execution.downscaling import downscale
from oomguard._execution.eager import Retracer, why_not_traceable
from oomguard._execution.executor import Executor, executor_for
from oomguard._execution.history import History
from oomguard._execution.microbatch.finite import NonFiniteSplitError
from oomguard._execution.microbatch.outputs import join_outputs
from oomguard._execution.monitor import Monitor
from oomguard._execution.residence import Residence
from oomguard._execution.rewriting import RewriteError, StalePlanError
from oomguard._execution.step import Step
from oomguard._execution.stop import release_tensors, stop_run
from oomguard._execution.update import UpdateCutShortError
from oomguard._execution.updater import Updater
from oomguard._execution.waiting import announced_if_slow
from oomguard._images.scaling import Scaling
from oomguard._messages import Caveat, caveat, logger
from oomguard._planning.calibration import is_worth_collecting, runs_before_fixing_shapes
from oomguard._planning.plan import Plan, Rewrite, Stop
from oomguard._planning.planner import (
    is_only_smaller,
    next_plan,
    refusal,
    stop_for,
)
from oomguard._planning.situation import Situation
from oomguard._planning.sizes import micro_batch_count
from oomguard._policy import Policy, first_refused
from oomguard._report import Reporter
from oomguard._runtime.host_buffers import HOST_BUFFERS
from oomguard._types import Nest

# Without accumulation: the size and the outputs of each micro-batch that has made its update.
_Done = list[tuple[int, Nest]]


class _TryAgainError(Exception):
    """The attempt has changed nothing, and there is another to make."""


class _StepsOwnError(Exception):
    """What a rewritten step raised is the step's own error, as far as can be told."""


@dataclass
class _Attempts:
    """What has been tried on one batch.

    Attributes:
        broken_before: The rewrites that earlier batches ruled out.
        failed: The plans that ran out of memory, the last of them with `cause`.
    """

    broken_before: dict[Rewrite, str] = field(default_factory=dict)
    failed: list[Plan] = field(default_factory=list)
    cause: Exception | None = None
    rewrite_errors: list[RewriteError] = field(default_factory=list)
    done: _Done = field(default_factory=list)


class GuardedStep:
    """Runs `step` on one device, a batch at a time.

    Args:
        executors: Carries traces from one run to the next.

    Attributes:
        batch_axes: Returns the batch axis of each flat output, once a batch has run.
    """

    def __init__(
        self,
        step: Step,
        policy: Policy,
        monitor: Monitor,
        scaling: Scaling,
        executors: list[Executor] | None = None,
    ) -> None:
        self.step, self.reporter = step, Reporter(monitor.report, step.phase)
        self._policy, self._monitor, self._scaling = policy, monitor, scaling
        self._executors = [] if executors is None else executors
        self._history = History(policy, scaling, self.reporter, Host())
        if monitor.fatal_size and step.phase == "train":
            self._history.note_death(monitor.fatal_size)
        self.batch_axes: Callable[[], Sequence[int]] = list
        self._retracer: Retracer | None = None
        self.residence = Residence(step, policy, self._history)
        self._plans = AdoptedPlans(step, self.reporter, monitor, self._history, self.residence)
        weakref.finalize(self, HOST_BUFFERS.release)  # Custom loops never call `release`.

    def __call__(self, data: Nest, variant: Hashable = None) -> Nest:
        """Returns the step's outputs. `variant` is what a trace depends on, besides shapes."""
        if tf.config.experimental.get_synchronous_execution():
            return self._see_through(data, variant)
        # An asynchronous error would arrive after the rollback has let go.
        tf.config.experimental.set_synchronous_execution(True)
        try:
            return self._see_through(data, variant)
        finally:
            tf.config.experimental.set_synchronous_execution(False)

    def _see_through(self, data: Nest, variant: Hashable) -> Nest:
        if self.residence.was_changed_by_others(self._executors):
            self._plans.clear()
        attempts = _Attempts(dict(self._history.broken))
        try:
            while True:
                with suppress(_TryAgainError):
                    return self._attempt(data, variant, attempts)
        except _StepsOwnError:
            self._history.broken = attempts.broken_before
            self._plans.clear()
        finally:
            for executor in self._executors:
                executor.traces.journal.clear()
        raise attempts.rewrite_errors[0].cause

    def _attempt(self, data: Nest, variant: Hashable, attempts: _Attempts) -> Nest:
        plan = None
        try:
            batch = Batch(self._scaling.apply(data))
            key = batch.shapes, variant, self._retraced(batch)
            batch = self._along_the_peak(batch)
            adopted = self._plans.get(key) or self._plan(key, batch, data, attempts)
            plan = adopted.plan
            if not (plan.guarded or adopted.runs):
                self._go_unguarded(adopted.executor, batch)
            is_new = not adopted.runs and (plan.recompute or plan.partitioned or plan.offload)
            with (
                announced_if_slow("compiling the rewritten step") if is_new else nullcontext(),
                adopted.executor.rewrites.recomputing(plan, batch),
            ):
                outputs = self._run(adopted, batch, attempts.done)
        except (_TryAgainError, _StepsOwnError):
            raise
        except InitialisedByStepError as error:
            return self._run_plainly(data, f"{error}, in this batch alone")
        except StalePlanError:
            self._plans.forget(key)
        except NonFiniteSplitError as error:
            self._stop_splitting(str(error), batch)
        except UpdateCutShortError as error:
            self.reporter.report.failed_allocations += 1
            stop = stop_for(self._situation(batch, attempts.failed), update_failed=True)
            self.stop(error.__cause__, stop, weights_intact=False)
        except RewriteError as error:
            self._rule_out(error, batch, attempts)
        except Exception as error:
            if has_other_padding(error):
                self._trace_again(is_right_padded=False)
            is_suspect = plan is not None and may_hide_out_of_memory(error)
            if isinstance(error, OutOfMemoryError) or not (is_suspect or is_out_of_memory(error)):
                raise
            self.reporter.report.failed_allocations += 1
            release_tensors(error)
            if plan is None or not (is_suspect or is_recoverable(error)):
                self.stop(error)
            executor, attempts.cause = self.executor_for(batch), error
            self.accept(*executor.traces.journal.doubts(error), cause=error)
            self._history.note_failure(executor, plan, batch, self._budget())
            attempts.failed.append(plan)
            self._plans.forget(key)
        else:
            self._report(attempts, adopted.executor.updater)
            self._scaling.rebuild = None  # A new model would lose what this one has learnt.
            self._plans.learn(key, adopted, batch)
            return outputs
        raise _TryAgainError

    def _plan(self, key: Hashable, batch: Batch, data: Nest, attempts: _Attempts) -> Adopted:
        """Chooses a plan for batches like this one, and prepares the device for it."""
        executor = self.executor_for(batch)
        if executor.traces.goes_on:  # The step cannot be traced as it is written without them.
            executor.build_slots(on_host=self.residence.starts_on_host(executor, self._budget()))
        plan, now = self.choose(executor, batch, attempts)
        is_rewritten = plan.partitioned or plan.recompute
        if is_rewritten and executor.traces.may_assume_padding and not self._retracer:
            self._trace_again(is_right_padded=True)
        if plan.scale < now.step.scale:
            smaller = downscale(self.step, self._scaling, self.reporter, plan, now, data)
            if smaller is not None:
                self._executors[:] = smaller
                self._plans.clear(with_smaller_batches=True)
                self._history.forget_failures(math.inf)
            raise _TryAgainError
        self.residence.reserve(executor, plan, now)
        if not self.step.eager:
            # Only now, so that the plan can say where they go.
            is_stale = executor.build_slots(on_host=plan.offload.slot_bytes > 0)
            if (is_stale and plan.recompute) or executor.stops_deferring():
                raise _TryAgainError  # The plan is for a trace that has just been replaced.
        plan = plan if attempts.failed else executor.rewrites.keeping_draws(plan, batch)
        if not (adopted := self._plans.adopt(key, executor, plan, now, batch)):
            raise _TryAgainError
        self.batch_axes = partial(executor.batch_axes, [batch.shapes_at(size) for size in (2, 3)])
        return adopted

    def _run_plainly(self, data: Nest, reason: str) -> Nest:
        step = self.step
        self.reporter.event("unguarded", reason=reason)
        function = tf.function(
            step.function, autograph=step.autograph, jit_compile=step.jit_compile
        )
        try:
            with step.surroundings() if self._scaling.scale else nullcontext():
                outputs = function(self._scaling.apply(data))
        except tf.errors.OpError as error:
            if not is_out_of_memory(error):
                raise
            self.stop(error, weights_intact=False)
        self.reporter.step += 1
        return outputs

    def _trace_again(self, *, is_right_padded: bool) -> NoReturn:
        self.step = replace(self.step, is_right_padded=is_right_padded)
        self._executors.clear()
        self._plans.clear()
        raise _TryAgainError

    def _rule_out(self, error: RewriteError, batch: Batch, attempts: _Attempts) -> None:
        """Has the batch run without the rewrite that failed, unless the step is at fault."""
        logger.debug("could not run the rewritten step", exc_info=error.cause)
        release_tensors(error)
        attempts.rewrite_errors.append(error)
        is_repeated = sum(it.may_be_the_steps for it in attempts.rewrite_errors) > 1
        if is_repeated or self.executor_for(batch).traces.journal.doubts(error.cause):
            raise _StepsOwnError
        self._history.broken[error.rewrite] = type(error.cause).__name__
        self._plans.clear()

    def _retraced(self, batch: Batch) -> Executor | None:
        """Returns the executor for this batch's trace, once an eager step has needed one."""
        is_untried = self.step.eager and not self._history.why_not_traced
        if is_untried and self._history.has_failures and self._policy.accumulate:
            retracer = Retracer(self.step)
            self._history.why_not_traced = why_not_traceable(retracer, batch)
            if not self._history.why_not_traced:
                self._retracer, self.step = retracer, retracer.step
                self.reporter.event("eager-traced")
        if self._retracer is None:
            return None
        self._executors = [self._retracer.executor_for(batch)]
        if self._executors[0].traces.deferred.has_seeded_kernel:
            self.accept(caveat("random-draws"))
        return self._executors[0]

    def _along_the_peak(self, batch: Batch) -> Batch:
        """Returns `batch`, with the first dimension that most of the step's memory has as size."""
        if self.step.eager or len(batch.lengths) < 2:
            return batch
        return Batch(batch.data, self.executor_for(batch).traces.heaviest_length(batch))

    def note_failure(self, data: Nest) -> None:
        """Takes into account that `data` has run out of memory outside the guard."""
        batch = self._along_the_peak(Batch(data))
        self.reporter.report.failed_allocations += 1
        executor, self._history.has_failed_unguarded = self.executor_for(batch), True
        self._history.note_failure(executor, Plan(batch.size), batch, self._budget())

    def executor_for(self, batch: Batch) -> Executor:
        return executor_for(self.step, batch, self._executors)

    @collector_paused()
    def choose(
        self, executor: Executor, batch: Batch, attempts: _Attempts | None = None
    ) -> tuple[Plan, Situation]:
        """Asks the planner, and ends the run if it has no plan left."""
        attempts = attempts or _Attempts()
        failed, cause = attempts.failed, attempts.cause
        budget = self._budget()
        if not failed:  # Never within a batch, so that its attempts come to an end.
            self._history.forget_failures(budget)
        now = self._history.situation(executor, batch, failed, budget)
        if self.reporter.step == 0 and now.peak(now.whole) > budget:
            now = replace(now, budget=self._budget_without_garbage(executor, now))
        with announced_if_slow("planning how to fit the step into memory"):
            plan = next_plan(now)
        if cause and not is_recoverable(cause) and not is_only_smaller(plan, now):
            raise cause  # Smaller batches have not helped, so memory was hardly the reason.
        if any(error.may_be_the_steps for error in attempts.rewrite_errors) and (
            isinstance(plan, Stop) or now.memory.estimate(plan) > now.budget
        ):
            raise _StepsOwnError  # No plan that could tell is expected to fit.
        if isinstance(plan, Stop):
            self.stop(cause, plan)
        return plan, now

    def stop(
        self, cause: BaseException | None, stop: Stop | None = None, *, weights_intact: bool = True
    ) -> NoReturn:
        device, facts = self.step.device, self.step.model_facts()
        stop_run(self.reporter, cause, stop, device=device, weights_intact=weights_intact, **facts)

    @property
    def graph(self) -> tf.Graph:
        """The step as it was last traced, for display; empty if it never was."""
        is_traced = self._executors and not self.step.eager
        return self._executors[-1].traces.deferred.original.graph if is_traced else tf.Graph()

    def release(self) -> None:
        HOST_BUFFERS.release()
        for executor in self._executors:
            executor.updater.release()

    def _go_unguarded(self, executor: Executor, batch: Batch) -> None:
        """Raises an out-of-memory error that can be undone, unless the unguarded step fits."""
        executor.dry_run_unguarded(batch)
        copies = self._history.memory_model(executor, batch, 0).costs.guard_overhead
        self._plans.announcer.unguarded(copies)

    def _run(self, adopted: Adopted, batch: Batch, done: _Done) -> Nest:
        executor, plan, size = adopted.executor, adopted.plan, adopted.plan.micro_batch_size
        if adopted.runs == 1 and adopted.is_estimated:
            # The first run's peak includes compiling and autotuning. The second's is measured.
            self._monitor.read(self.step.device, new_peak=True)
        looped = looped_by(plan.chunking)
        if executor.rewrites.draws_afresh or (looped and looped.draws_other_numbers):
            self.accept(caveat("random-draws"))
        if plan.accumulate and not done:
            if size < batch.size and not plan.tile:
                self.accept(
                    *executor.rewrites.splitter.caveats(batch, partitioned=plan.partitioned)
                )
            if adopted.runs == runs_before_fixing_shapes(micro_batch_count(batch.size, size)):
                executor.fix_shapes(plan, batch, adopted.budget)
            return self._run_as_one_update(executor, plan, batch)

        is_nested = executor.traces.deferred.updates_by_itself
        reason = "the step's update cannot be deferred" if is_nested else "accumulate=False"
        # The planner splits without accumulation only if the policy allows it.
        self.reporter.caveats(caveat("update-per-micro-batch", reason=reason))
        summed = executor.rewrites.splitter.approximation.totals(batch, size).outputs
        while (start := sum(samples for samples, _ in done)) < batch.size:
            part = batch.slice(start, min(start + size, batch.size))
            done.append((part.size, self.executor_for(part).run_part(plan, part, batch)))
        sizes, outputs = zip(*done, strict=True)
        return join_outputs(outputs, sizes, executor.traces.deferred.running_outputs, summed=summed)

    def accept(self, *caveats: Caveat, cause: Exception | None = None) -> None:
        """Reports what makes the coming update inexact, or stops ahead of it if it must not be."""
        if refused := first_refused(caveats, self._policy):
            self.stop(cause, refusal(refused, self._policy))
        self.reporter.caveats(*caveats)

    def _run_as_one_update(self, executor: Executor, plan: Plan, batch: Batch) -> Nest:
        return executor.run(plan, batch)

    def _report(self, attempts: _Attempts, updater: Updater) -> None:
        """Reports a batch that has run, with what it recovered from on the way."""
        for failure in attempts.rewrite_errors:
            kind = type(failure.cause).__name__
            self.reporter.event("rewrite-failed", remedy=failure.rewrite.value, error=kind)
        self.reporter.step += 1
        if updater.failures:
            self.reporter.report.failed_allocations += updater.failures
            updater.failures = 0
            if updater.draws_afresh:
                self.accept(caveat("random-draws"))

    def _stop_splitting(self, reason: str, batch: Batch) -> None:
        if self._history.why_not_split:  # Only the rest of a batch that was partly run is left.
            self.stop(None, stop_for(self._situation(batch)))
        self._history.why_not_split = reason
        self._plans.clear()
        self.reporter.event("kept-whole", reason=reason)

    def _situation(self, batch: Batch, failed: Sequence[Plan] = ()) -> Situation:
        return self._history.situation(self.executor_for(batch), batch, failed, self._budget())

    def _budget_without_garbage(self, executor: Executor, now: Situation) -> int:
        """Returns what is free once any discarded model has been collected."""
        memory = self._monitor.read(self.step.device)
        own = executor.bytes_on_device() + now.step.input_bytes()
        if not is_worth_collecting((memory.in_use or math.inf) - own, memory.available):
            return memory.available
        gc.collect()
        return self._budget()

    def _budget(self) -> int:
        return self._monitor.read(self.step.device).available
