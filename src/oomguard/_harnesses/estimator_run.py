"""The loop that sees an Estimator's training through: try a plan, and on a shortage the next."""

import logging
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from oomguard._devices.memory import measure
from oomguard._diagnosis.classify import is_out_of_memory, is_recoverable
from oomguard._errors import OutOfMemoryError
from oomguard._footprint.estimate import estimate
from oomguard._footprint.result import Footprint
from oomguard._footprint.snapshot import Snapshot
from oomguard._harnesses.estimator_attempt import (
    Attempt,
    CannotAccumulateError,
    CannotSplitError,
    Plan,
    Progress,
)
from oomguard._harnesses.estimator_scaling import Resizing, sample_of, shapes_in
from oomguard._keras_compat.sizing import global_state
from oomguard._log import logger
from oomguard._policy import Policy
from oomguard._recovery import ladder
from oomguard._recovery.downscale import CannotDownscaleError, Scale, choose_scale
from oomguard._recovery.final import final_error, release_tensors
from oomguard._recovery.graph_checks import GraphVariables, device_of, report_misplacement
from oomguard._recovery.monitor import Monitor
from oomguard._recovery.scaling import Scaling
from oomguard._report import Report, record, record_caveat
from oomguard._sizes import format_size
from oomguard._tf_private import estimator as private

_COLLECTIVES = ("Horovod", "Collective", "Nccl")
_SEARCH_STEPS = 5

# Estimators whose checkpoints have the shapes of smaller images.
_KEPT_SCALES: WeakKeyDictionary[Any, Scale] = WeakKeyDictionary()


class _BuiltError(Exception):
    """Leaves `Estimator.train` with a graph that is not going to run."""


class GuardedRun:
    """One call of `oomguard.train`. The session's `config` is in force, and may be changed."""

    def __init__(self, estimator: Any, input_fn: Any, config: Any, policy: Policy) -> None:
        self._estimator, self._input_fn = estimator, input_fn
        self._config, self._policy = config, policy
        self.report = Report()
        self._monitor, self._progress = Monitor(self.report), Progress()
        self._plan = Plan(accumulate=policy.accumulate, min_batch_size=policy.min_batch_size)
        self._restore_random_state = _random_state()
        self._facts: dict[str, Any] = {}
        self._advice: list[str] = []
        self._is_planned = self._whole_has_failed = self._reshapes_weights = False
        self._unsplittable: str | None = None
        self._shapes: dict[str, list[int]] = {}
        self._take(device_of(config))

    def train(self, hooks: list[Any], steps: Any, max_steps: Any, listeners: list[Any]) -> None:
        run_config = self._estimator.config
        if run_config.train_distribute or run_config.cluster_spec:
            self._train_unguarded(hooks, steps, max_steps, listeners)
            return
        if scale := _KEPT_SCALES.get(self._estimator):
            Scaling(self.report, 1, "train", scale).announce("the checkpoint is for smaller images")
        try:
            while not self._try(hooks, steps, max_steps, listeners):
                self._restore_random_state()
                if steps is not None and self._progress.first_step is not None:
                    steps, max_steps = None, self._progress.first_step + steps
        finally:
            if self._reshapes_weights and (resizing := self._plan.resizing):
                private.keep_model_calls_through(self._estimator, resizing.call_model)
                _KEPT_SCALES[self._estimator] = resizing.scale

    def _train_unguarded(self, *arguments: Any) -> None:
        self._turn_recovery_off("the Estimator is distributed")
        try:
            self._estimator.train(self._input_fn, *arguments)
        except Exception as error:
            if is_out_of_memory(error) and not isinstance(error, OutOfMemoryError):
                self.report.failed_allocations += 1
                raise self._stop(error) from error
            report_misplacement(error, self.report)
            raise

    def _try(self, hooks: list[Any], steps: Any, max_steps: Any, listeners: list[Any]) -> bool:
        """Returns whether training has finished. If not, the plan has changed."""
        attempt = self._attempt(self._plan, self._inspect)
        try:
            with private.savers_forgotten(hooks):
                attempt.train(
                    self._input_fn,
                    hooks,
                    steps=steps,
                    max_steps=max_steps,
                    saving_listeners=listeners,
                )
        except _BuiltError:
            self._remedy_ahead()
        except CannotAccumulateError as obstacle:
            self._plan = replace(self._plan, accumulate=False)
            self._say("split", f"halving plainly, since {obstacle}")
        except CannotSplitError as obstacle:
            self._give_up_splitting(str(obstacle))
        except OutOfMemoryError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                self._recover(attempt, error)
            elif report_misplacement(error, self.report) or not self._adapt(attempt, error):
                raise
        else:
            self._monitor.read(self._device)
            return True
        return False

    def _attempt(self, plan: Plan, inspect: Callable[[Attempt], None]) -> Attempt:
        return Attempt(self._estimator, plan, self._progress, self._monitor, self._device, inspect)

    def _inspect(self, attempt: Attempt) -> None:
        """Sizes the first graph of each scale, and abandons it unless it is expected to fit."""
        if attempt.plan.pieces > 1 and not attempt.plan.accumulate:
            self._caveat("each piece makes an update of its own, as a smaller batch would")
        if self._is_planned:
            return
        self._is_planned = True
        assert attempt.graph
        self._progress.batch_size = self._progress.batch_size or attempt.batch.declared_size
        self._variables = GraphVariables(attempt.graph, self._device)
        self._facts, self._shapes = self._variables.facts, self._shapes or shapes_in(attempt.graph)
        if any(op.type.startswith(_COLLECTIVES) for op in attempt.graph.get_operations()):
            self._turn_recovery_off("the step waits for other workers")
        elif not attempt.batch.tensors:
            self._unsplittable = "`input_fn` returns no tensor with a row for each sample"
        self._footprint = self._estimate(attempt.graph) if self._policy.plan_ahead else None
        if self._variables.on_device > self._available or (
            self._footprint and not self._unsplittable and self._peak() > self._budget
        ):
            raise _BuiltError

    def _remedy_ahead(self) -> None:
        variables, size = self._variables, self._progress.batch_size
        if variables.on_device > self._available:
            reason = (
                f"weights and slots take {format_size(variables.on_device)}, most of it in "
                f"`{variables.sizes.layers[0].name}`, with {format_size(self._available)} free"
            )
            if not (self._downscale(reason) or self._move_to_cpu(reason)):
                raise self._stop(None)
            return
        assert self._footprint and size
        reason = (
            f"a batch of {size} needs about {format_size(self._peak())} "
            f"with {format_size(self._available)} free"
        )
        pieces = self._pieces_that_fit(self._footprint, variables)
        if not pieces and (self._peak() <= self._available or self._downscale(reason)):
            return
        # An estimate alone is no reason to stop: a real allocation decides.
        self._split(pieces or self._most_pieces(), f"{reason}; running it as", "plan")

    def _recover(self, attempt: Attempt, error: Exception) -> None:
        self.report.failed_allocations += 1
        self._monitor.read(self._device)
        release_tensors(error)
        # A smaller batch does nothing for a failure in restoring, saving or evaluating.
        if not is_recoverable(error) or attempt.stage not in ("setup", "step"):
            raise self._stop(error) from error
        plan, size, most = attempt.plan, self._progress.batch_size, self._most_pieces()
        self._whole_has_failed |= plan.pieces == 1
        piece = size and ladder.piece_size(size, plan.pieces)
        reason = f"{piece} samples ran out of memory" if piece else "a batch ran out of memory"
        if attempt.stage == "setup":
            reason, piece = "the weights could not be initialised", None

        if attempt.stage == "step" and plan.pieces < most:
            self._split(min(2 * plan.pieces, most), f"{reason}; running batches as", "split")
        elif size and piece and self._whole_may_fit(size, piece):
            self._plan = replace(plan, pieces=1, fixed_size=None)
            self._turn_recovery_off(
                "there is no room for the copy of the gradients that pieces need"
            )
        elif not (self._downscale(reason) or self._move_to_cpu(reason)):
            if not self._unsplittable and piece and piece > 1:
                self._advice.append(
                    "Allow smaller pieces, with a lower Policy(min_batch_size=...)."
                )
            raise self._stop(error, piece_size=piece) from error

    def _adapt(self, attempt: Attempt, error: Exception) -> bool:
        """Tries another way if `error` may come from the pieces. If not, it will come again."""
        is_first_step = attempt.stage == "step" and self._progress.runs == 0
        is_about_shapes = is_first_step and isinstance(error, tf.errors.InvalidArgumentError)
        if attempt.plan.pieces == 1 or not (attempt.stage == "model" or is_about_shapes):
            return False
        release_tensors(error)
        size = self._progress.batch_size
        if attempt.plan.fixed_size or not size:
            self._give_up_splitting("`model_fn` works for no smaller size")
        else:
            self._plan = replace(self._plan, fixed_size=size)
            self._split(
                self._plan.pieces, "`model_fn` needs a fixed size; building it for", "split"
            )
        return True

    def _give_up_splitting(self, reason: str) -> None:
        """Goes back to whole batches, which fail or not as they would have unguarded."""
        self._plan = replace(self._plan, pieces=1, fixed_size=None)
        self._turn_recovery_off(f"the batch cannot be split: {reason}")

    def _split(self, pieces: int, words: str, action: str) -> None:
        size, fixed_size = self._progress.batch_size, None
        if pieces == 1:
            return
        if size and self._plan.fixed_size:
            pieces = next(count for count in range(pieces, size + 1) if size % count == 0)
            fixed_size = size // pieces
        self._plan = replace(self._plan, pieces=pieces, fixed_size=fixed_size)
        cut = f"{pieces} pieces" + (f" of {ladder.piece_size(size, pieces)}" if size else "")
        self._say(action, f"{words} {cut}", logging.INFO if action == "plan" else logging.WARNING)

    def _most_pieces(self) -> int:
        if self._unsplittable:
            return 1
        return ladder.most_pieces(self._progress.batch_size or 2, self._policy.min_batch_size)

    def _whole_may_fit(self, size: int, piece: int) -> bool:
        copy = self._variables.sizes.gradients
        room = self._available - self._variables.on_device
        return not self._whole_has_failed and ladder.stock_may_fit(size, piece, room, copy)

    # Estimates

    def _take(self, device: str) -> None:
        self._device = device
        # The Estimator would start TensorFlow anyway. Until then, the allocator cannot be read.
        tf.config.list_logical_devices()
        self._available = self._monitor.read(device).available
        self._budget = self._available * (1 - self._policy.headroom)

    def _estimate(self, graph: tf.Graph) -> Footprint | None:
        try:
            size = self._progress.batch_size
            return estimate(graph, batch_size=size) if size else None
        except Exception:
            logger.debug("could not estimate the step's memory", exc_info=True)
            return None

    def _peak(self) -> int:
        assert self._footprint
        return self._footprint.peak - self._variables.elsewhere

    def _pieces_that_fit(self, footprint: Footprint, variables: GraphVariables) -> int | None:
        sums = variables.sizes.gradients if self._plan.accumulate else 0
        largest = footprint.max_batch_size(max(int(self._budget) + variables.elsewhere - sums, 0))
        return ladder.fewest_pieces(footprint.batch_size, self._most_pieces(), largest.__ge__)

    # Remedies that the policy must allow

    @cached_property
    def _sample(self) -> tuple[Any, Any]:
        return sample_of(self._estimator, self._input_fn, self._config)

    def _downscale(self, reason: str) -> bool:
        """Takes the largest size that is expected to fit or, failing that, the smallest allowed."""
        if self._policy.min_scale == 1:
            return False
        now = self._plan.resizing.scale.factor if self._plan.resizing else 1.0
        # The estimate has proved wrong, so the area is at least halved.
        high = now * ladder.shrink_factor(0, 0, 0) if self.report.failed_allocations else now
        low = self._policy.min_scale
        try:
            best, graph = self._resizing_near(low, now)
        except CannotDownscaleError as refusal:
            self._advice.append(f"The images were not downscaled further: {refusal}.")
            return False
        for _ in range(_SEARCH_STEPS if low < high else 0):
            middle = (low + high) / 2
            with suppress(CannotDownscaleError):
                candidate = self._resizing_near(middle, now)
                if self._fits(candidate[1]):
                    (best, graph), low = candidate, middle
                    continue
            high = middle
        self._reshapes_weights = shapes_in(graph) != self._shapes
        self._plan = replace(self._plan, pieces=1, fixed_size=None, resizing=best)
        self._is_planned = self._whole_has_failed = False
        Scaling(self.report, low, "train", best.scale).announce(reason, **self._when())
        return True

    def _resizing_near(self, factor: float, now: float) -> tuple[Resizing, tf.Graph]:
        found: list[tuple[Resizing, tf.Graph]] = []

        def abandon(_attempt: Attempt) -> None:
            raise _BuiltError

        def objection(scale: Scale) -> str | None:
            if scale.factor >= now:
                return f"min_scale={self._policy.min_scale} allows no smaller size"
            resizing = Resizing(scale, self._sample)
            attempt = self._attempt(Plan(resizing=resizing), abandon)
            try:
                with suppress(_BuiltError):
                    attempt.train(self._input_fn, [])
            except ValueError:
                return "`model_fn` takes no smaller images"
            assert attempt.graph
            found.append((resizing, attempt.graph))
            return self._clash_with_checkpoint(attempt.graph)

        sample = self._sample
        with tf.__internal__.eager_context.eager_mode():
            choose_scale(sample, factor, self._policy.min_scale, objection)
        return found[-1]

    def _clash_with_checkpoint(self, graph: tf.Graph) -> str | None:
        if not (checkpoint := self._estimator.latest_checkpoint()):
            return None
        saved = dict(tf.train.list_variables(checkpoint))
        for name, shape in shapes_in(graph).items():
            if shape != self._shapes.get(name) and shape != saved.get(name):
                return (
                    f"that would change the shape of `{name}`, which {checkpoint} holds. "
                    "Resize them in `input_fn`, and train in a new `model_dir`"
                )
        return None

    def _fits(self, graph: tf.Graph) -> bool:
        variables, footprint = GraphVariables(graph, self._device), self._estimate(graph)
        if footprint is None:
            return variables.on_device + 4 * variables.sizes.gradients <= self._budget
        is_whole = footprint.peak - variables.elsewhere <= self._budget
        return is_whole or bool(self._pieces_that_fit(footprint, variables))

    def _move_to_cpu(self, reason: str) -> bool:
        if "GPU" not in self._device or self._variables.sizes.total > measure("CPU:0").available:
            return False
        if not self._policy.cpu_fallback:
            self._advice.append("Train in host memory, slowly, with Policy(cpu_fallback=True).")
            return False
        self._config.device_count["GPU"] = 0
        self._config.ClearField("gpu_options")
        self._take("CPU:0")
        self._plan = replace(self._plan, pieces=1, fixed_size=None)
        self._is_planned = self._whole_has_failed = False
        self._say("cpu", f"{reason}; training on the CPU, which is much slower")
        return True

    # Words

    def _when(self) -> dict[str, Any]:
        started = self._progress.first_step is not None
        return {"phase": "train", "step": self._progress.reached} if started else {}

    def _say(self, action: str, message: str, level: int = logging.WARNING) -> None:
        record(self.report, action, message, level=level, **self._when())

    def _caveat(self, caveat: str) -> None:
        record_caveat(self.report, caveat, **self._when())

    def _turn_recovery_off(self, reason: str) -> None:
        self._unsplittable = reason
        self._advice.append(f"Lower the batch size yourself, since {reason}.")
        self._say("stock", f"running the stock step, with recovery off: {reason}")

    def _stop(self, cause: Exception | None, **facts: Any) -> OutOfMemoryError:
        return final_error(
            cause,
            self.report,
            device=self._device,
            advice=self._advice,
            **self._when(),
            **self._facts,
            **facts,
        )


def _random_state() -> Callable[[], None]:
    """Returns what lets a second graph draw the seeds and orders that the first one drew."""
    python, numpy = random.getstate(), np.random.get_state()
    keras = Snapshot(getattr(owner, name) for owner, name in global_state())

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        keras.restore()

    return restore
