"""The loop that sees an Estimator's training through: try a plan, and on a shortage the next."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tensorflow as tf

from oomguard._devices.memory import measure
from oomguard._diagnosis.classify import is_out_of_memory, is_recoverable
from oomguard._errors import OutOfMemoryError
from oomguard._execution.monitor import Monitor
from oomguard._execution.stop import final_error, release_tensors
from oomguard._images.scale import CannotDownscaleError
from oomguard._images.scaling import Scaling
from oomguard._integrations.tf1.attempt import Attempt, Onlooker
from oomguard._integrations.tf1.checks import (
    device_of,
    folds_constants,
    has_collectives,
    report_misplacement,
)
from oomguard._integrations.tf1.costs import GraphPlanner
from oomguard._integrations.tf1.downscaling import KEPT_SCALES, Downscaler
from oomguard._integrations.tf1.progress import (
    AbandonedError,
    CannotAccumulateError,
    CannotSplitError,
    Plan,
    Progress,
    random_state,
)
from oomguard._integrations.tf1.resizing import Resizing
from oomguard._planning import sizes as ladder
from oomguard._policy import Policy
from oomguard._report import Report, record
from oomguard._sizes import format_size


class GuardedRun:
    """One call of `oomguard.train`. The session's `config` is in force, and may be changed."""

    def __init__(
        self, estimator: Any, input_fn: Any, config: Any, policy: Policy, report: Report
    ) -> None:
        self._estimator, self._input_fn = estimator, input_fn
        self._config, self._policy = config, policy
        self.report = report
        self._monitor, self._progress = Monitor(self.report), Progress()
        self._plan = Plan(accumulate=policy.accumulate, min_batch_size=policy.min_batch_size)
        self._planner: GraphPlanner | None = None
        self._downscaler: Downscaler | None = None
        self._advice: dict[str, str] = {}
        self._can_split = self._is_alone = True
        self._has_images = self._whole_has_failed = False
        self._began_afresh = estimator.latest_checkpoint() is None
        self._take(device_of(config))

    def train(self, **arguments: Any) -> None:
        run_config = self._estimator.config
        if run_config.train_distribute or run_config.cluster_spec:
            self._join_other_workers()
        if scale := KEPT_SCALES.get(self._estimator):
            Scaling(self.report, 1, "train", scale).announce("the checkpoint is for smaller images")
        restore_random_state, steps = random_state(), arguments["steps"]
        try:
            while not self._try(arguments):
                restore_random_state()
                if steps is not None and self._progress.first_step is not None:
                    arguments.update(steps=None, max_steps=self._progress.first_step + steps)
        finally:
            if self._downscaler:
                self._downscaler.keep_checkpoints_loadable()

    def _try(self, arguments: dict[str, Any]) -> bool:
        """Returns whether training has finished. If not, the plan has changed."""
        attempt = self._attempt(self._plan, self._inspect)
        try:
            attempt.train(self._input_fn, **arguments)
        except AbandonedError:
            self._remedy_ahead()
        except CannotAccumulateError as obstacle:
            self._plan = replace(self._plan, obstacle=str(obstacle))
        except CannotSplitError as obstacle:
            self._stop_splitting(f"the batch cannot be split: {obstacle}")
        except OutOfMemoryError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                self._remedy(attempt, error)
            elif report_misplacement(error, self.report) or not self._adapt(attempt, error):
                raise
        else:
            self._monitor.read(self._device)
            return True
        return False

    def _attempt(self, plan: Plan, inspect: Callable[[Attempt], None]) -> Attempt:
        kind = Attempt if self._is_alone else Onlooker
        return kind(self._estimator, plan, self._progress, self._monitor, self._device, inspect)

    def _inspect(self, attempt: Attempt) -> None:
        """Sizes the first graph of each scale and device, and abandons it if it will not fit."""
        if self._planner and (self._planner.batch_size or not self._progress.batch_size):
            return
        self._progress.batch_size = self._progress.batch_size or attempt.batch.declared_size
        self._has_images = any(tensor.shape.rank == 4 for tensor in attempt.batch.tensors)
        planner = self._planner = self._size(attempt)
        if self._is_alone and has_collectives(planner.graph):
            self._join_other_workers()
        self._can_split &= bool(attempt.batch.tensors)
        if not planner.variables_fit or (
            self._policy.plan_ahead and self._is_alone and planner.fewest_pieces(1) != 1
        ):
            raise AbandonedError

    def _remedy_ahead(self) -> None:
        planner, most = self._planner, self._most_pieces()
        assert planner
        free = f"with {format_size(planner.available)} free"
        if not planner.variables_fit:
            size, layer = planner.variables.on_device, planner.variables.sizes.layers[0].name
            reason = f"weights and slots take {format_size(size)}, most of it in `{layer}`, {free}"
            if not self._take_a_last_resort(reason):
                raise self._stop(None)
            return
        size = self._progress.batch_size or 0
        reason = f"a batch of {size} needs about {format_size(planner.peak)} {free}"
        pieces = planner.fewest_pieces(most)
        if not pieces and (planner.peak <= planner.available or self._downscale(reason)):
            return
        # An estimate alone is no reason to stop: a real allocation decides.
        if most > 1:
            self._split(pieces or most, "plan", f"{reason}; running it as")

    def _remedy(self, attempt: Attempt, error: Exception) -> None:
        """Takes the next remedy after a failure. Those that are exact go first."""
        self.report.failed_allocations += 1
        self._monitor.read(self._device)
        release_tensors(error)
        # No remedy here touches a failure in the input, or in a hook that saves or evaluates.
        if not (self._planner and is_recoverable(error) and attempt.stage in ("setup", "step")):
            raise self._stop(error) from error
        if attempt.stage == "setup":
            if not self._take_a_last_resort("the weights could not be initialised"):
                raise self._stop(error) from error
            return

        pieces, most, size = attempt.plan.pieces, self._most_pieces(), self._progress.batch_size
        self._whole_has_failed |= pieces == 1
        piece = ladder.piece_size(size, pieces) if size else None
        reason = f"{piece} samples ran out of memory" if piece else "a batch ran out of memory"
        if pieces < most:
            self._split(min(2 * pieces, most), "split", f"{reason}; running batches as")
        elif (
            size
            and piece
            and not self._whole_has_failed
            and self._planner.whole_may_fit(size, piece)
        ):
            self._stop_splitting("there is no room for the copy of the gradients that pieces need")
        elif not self._take_a_last_resort(reason):
            if self._can_split and piece != 1:
                self._advice["split"] = (
                    "Allow smaller pieces, with a lower Policy(min_batch_size=...)."
                )
            # With no size to go by, all that is known is that a batch took what was left.
            activations = None if piece else self._planner.room
            raise self._stop(error, piece_size=piece, activations=activations) from error

    def _adapt(self, attempt: Attempt, error: Exception) -> bool:
        """Tries another way if `error` may come from the pieces. If it does not, it comes again."""
        is_first_step = attempt.stage == "step" and self._progress.runs == 0
        is_about_shapes = is_first_step and isinstance(error, tf.errors.InvalidArgumentError)
        if attempt.plan.pieces == 1 or not (attempt.stage == "model" or is_about_shapes):
            return False
        release_tensors(error)
        if attempt.plan.fixed_size or not self._progress.batch_size:
            self._stop_splitting("the batch cannot be split: `model_fn` works for no smaller size")
        else:
            self._plan = replace(self._plan, fixed_size=self._progress.batch_size, obstacle=None)
            self._split(
                self._plan.pieces, "split", "`model_fn` needs a fixed size; building it for"
            )
        return True

    def _split(self, pieces: int, action: str, words: str) -> None:
        size, fixed_size = self._progress.batch_size, None
        if size and self._plan.fixed_size:
            pieces = next(count for count in range(pieces, size + 1) if size % count == 0)
            fixed_size = size // pieces
            if fixed_size < self._policy.min_batch_size:
                self._stop_splitting(f"{size} samples make no equal pieces that are small enough")
                return
        self._plan = replace(self._plan, pieces=pieces, fixed_size=fixed_size)
        cut = f"{pieces} pieces" + (f" of {ladder.piece_size(size, pieces)}" if size else "")
        self._say(action, f"{words} {cut}", logging.INFO if action == "plan" else logging.WARNING)

    def _most_pieces(self) -> int:
        size = self._progress.batch_size or 1
        return ladder.most_pieces(size, self._policy.min_batch_size) if self._can_split else 1

    def _stop_splitting(self, reason: str) -> None:
        """Goes back to whole batches, which fail or not as they would have unguarded."""
        self._plan, self._can_split = replace(self._plan, pieces=1, fixed_size=None), False
        self._advice["split"] = f"Lower the batch size yourself, since {reason}."
        self._say("stock", f"running the stock step, with recovery off: {reason}")

    def _join_other_workers(self) -> None:
        self._is_alone = False
        self._stop_splitting("one worker of a distributed Estimator cannot split or restart alone")

    def _take_a_last_resort(self, reason: str) -> bool:
        return self._is_alone and (self._downscale(reason) or self._move_to_cpu(reason))

    def _downscale(self, reason: str) -> bool:
        min_scale = self._policy.min_scale
        if min_scale == 1 or not self._planner:
            if self._has_images:
                self._advice["scale"] = (
                    "Allow smaller images, with Policy(min_scale=0.5) for example."
                )
            return False
        self._downscaler = self._downscaler or Downscaler(
            self._estimator,
            self._input_fn,
            self._config,
            min_scale,
            self._planner.graph,
            self._size_at,
        )
        by = ladder.shrink_factor(0, 0, 0) if self.report.failed_allocations else 1.0
        try:
            resizing = self._downscaler.shrink(by, self._most_pieces(), self._began_afresh)
        except CannotDownscaleError as refusal:
            self._advice["scale"] = f"The images were not downscaled further: {refusal}."
            return False
        self._plan_afresh(resizing)
        Scaling(self.report, min_scale, "train", resizing.scale).announce(reason, **self._when())
        return True

    def _move_to_cpu(self, reason: str) -> bool:
        need = self._planner.variables.sizes.total if self._planner else 0
        if "GPU" not in self._device or need > measure("CPU:0").available:
            return False
        if not self._policy.cpu_fallback:
            self._advice["cpu"] = "Train in host memory, slowly, with Policy(cpu_fallback=True)."
            return False
        self._config.device_count["GPU"] = 0
        self._config.ClearField("gpu_options")
        self._take("CPU:0")
        self._plan_afresh(self._plan.resizing)
        self._say("cpu", f"{reason}; training on the CPU, which is much slower")
        return True

    def _plan_afresh(self, resizing: Resizing | None) -> None:
        self._plan = replace(self._plan, pieces=1, fixed_size=None, resizing=resizing)
        self._planner, self._whole_has_failed = None, False

    def _take(self, device: str) -> None:
        # The Estimator would start TensorFlow anyway. Until then, its allocators cannot be read.
        tf.config.list_logical_devices()
        self._device, self._available = device, self._monitor.read(device).available

    def _size(self, attempt: Attempt) -> GraphPlanner:
        size, device = self._progress.batch_size, self._device
        constants = self._began_afresh and folds_constants(self._config)
        return GraphPlanner(attempt.graph, size, device, self._available, self._policy, constants)

    def _size_at(self, resizing: Resizing) -> GraphPlanner:
        def abandon(_attempt: Attempt) -> None:
            raise AbandonedError

        attempt = self._attempt(Plan(resizing=resizing), abandon)
        with suppress(AbandonedError):
            attempt.train(self._input_fn, hooks=[])
        return self._size(attempt)

    def _when(self) -> dict[str, Any]:
        started = self._progress.first_step is not None
        return {"phase": "train", "step": self._progress.reached} if started else {}

    def _say(self, action: str, message: str, level: int = logging.WARNING) -> None:
        record(self.report, action, message, level=level, **self._when())

    def _stop(self, cause: Exception | None, **facts: Any) -> OutOfMemoryError:
        facts |= self._when()
        if self._planner:
            facts |= self._planner.variables.facts(measure(self._device).in_use)
        advice = list(self._advice.values())
        return final_error(cause, self.report, device=self._device, advice=advice, **facts)
