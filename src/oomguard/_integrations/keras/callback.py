"""`OOMGuard`: recovery for `model.fit`, `evaluate` and `predict`, from inside their loops."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from oomguard._compat.keras import models
from oomguard._compat.keras.callbacks import CallbackForAnyKeras
from oomguard._compat.keras.version import keras_of
from oomguard._devices.configure import advise_if_unconfigured
from oomguard._execution.monitor import Monitor
from oomguard._execution.offload.slots import Moves
from oomguard._images.scaling import TRAINED_SCALES, Scaling
from oomguard._integrations.backends import is_another_backend
from oomguard._integrations.keras.steps import (
    PHASES,
    GuardedFunction,
    build_slots_ahead,
    why_unguardable,
)
from oomguard._policy import Policy, policy_or_default
from oomguard._report import Report, Reporter
from oomguard._types import Callback, Function, Model

_Logs = dict[str, Any] | None


class OOMGuard(CallbackForAnyKeras):
    """Runs each batch that does not fit in memory as micro-batches, with one update.

    Put it first among the callbacks, so that the others see what it adds to each epoch's logs:
    `peak_memory_mib`, and `pieces`, the most micro-batches that a batch was split into.

    Args:
        policy: What it may do. By default, only what keeps the result.

    Attributes:
        report: What it did in its latest `fit`, `evaluate` or `predict`.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        super().__init__()
        self.policy = policy_or_default(policy)
        self.report = Report()
        self._continued: Report | None = None  # A report to write to, in place of a new one.
        self._outermost: str | None = None
        # By mode: Keras' own function, and what stands in for it.
        self._unguarded: dict[str, Function] = {}
        self._guarded: dict[str, GuardedFunction | None] = {}
        # `oomguard run --restarts` sets these. See `Monitor`.
        self._fatal_size: int | None = None
        self._on_size: Callable[[int], None] | None = None

    @property
    def _graph(self) -> tf.Graph | None:
        """The training step as it was last traced, while a guarded `fit` runs."""
        function = self._guarded.get("train")
        return function._step.graph if function else None

    def set_params(self, params: dict[str, Any]) -> None:
        """Keras calls this once a run, and not for validation, however the last run ended."""
        super().set_params(params)
        self._outermost = None

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._begin("train")
        if self.policy.offload and not is_another_backend(keras_of(self.model), self.report):
            build_slots_ahead(self.model)
        # From the start, so that an interrupted run has its report where it has its history.
        if history := getattr(self.model, "history", None):
            history.report = self.report

    def on_test_begin(self, logs: _Logs = None) -> None:
        models.look_up_test_function_at_each_step(self.model)
        if self._outermost != "train":
            self._begin("test")

    def on_predict_begin(self, logs: _Logs = None) -> None:
        self._begin("predict")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._monitor.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._stand_in("train")

    def on_test_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._stand_in("test")

    def on_predict_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._stand_in("predict")

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        function = self._guarded.get("train")
        entries = self._monitor.end_epoch(function.reporter.step if function else 0)
        if logs is not None:
            logs.update(entries)

    def on_train_end(self, logs: _Logs = None) -> None:
        self._end()

    def on_test_end(self, logs: _Logs = None) -> None:
        if self._outermost == "test":
            self._end()

    def on_predict_end(self, logs: _Logs = None) -> None:
        self._end()

    def _begin(self, mode: str) -> None:
        self._outermost, self._unguarded, self._guarded = mode, {}, {}
        self.report = self._continued or Report()
        self._monitor = Monitor(self.report, self._fatal_size, self._on_size)
        self._scaling = self._new_scaling()
        self._scaling.announce(Reporter(self.report))
        if advice := advise_if_unconfigured():
            Reporter(self.report).event("not-configured", advice=advice)

    def _stop(self, error: Exception) -> None:
        """Raises `OutOfMemoryError` for an error from outside the step, once a step has run."""
        if function := self._guarded.get(self._outermost or ""):
            function._step.stop(error)

    def _new_scaling(self) -> Scaling:
        scale = TRAINED_SCALES.get(self.model)
        has_images = scale or models.has_image_layers(self.model)
        refusal = None if has_images else "no layer works on 2D images"
        return Scaling(self.policy.min_scale, scale, refusal)

    def _end(self) -> None:
        self._monitor.read_all()
        for guarded in filter(None, self._guarded.values()):
            guarded.release()
        self._outermost, self._unguarded, self._guarded = None, {}, {}

    def _stand_in(self, mode: str) -> None:
        """Replaces `model.{mode}_function` for one call, so that nothing is ever left behind."""
        model, name = self.model, f"{mode}_function"
        # Another function means that a callback has compiled the model again.
        if (unguarded := getattr(model, name)) is not self._unguarded.get(mode):
            self._unguarded[mode], self._guarded[mode] = unguarded, self._guard(mode)
        if guarded := self._guarded.get(mode):
            _replace_once(model, name, lambda source: self._call(guarded, source))

    def _guard(self, mode: str) -> GuardedFunction | None:
        if is_another_backend(keras_of(self.model), self.report):
            return None
        if reason := why_unguardable(self.model, mode):
            Reporter(self.report, PHASES[mode]).event("unguarded", reason=reason)
            return None
        is_validation = mode != self._outermost
        return GuardedFunction(
            self.model, mode, self.policy, self._monitor, self._scaling, is_validation=is_validation
        )

    def _call(self, guarded: GuardedFunction, source: Any) -> Any:
        moves = Moves.count
        try:
            return guarded(source)
        finally:
            if Moves.count != moves:
                self._renew_functions()
            if self._scaling.scale and self._outermost == "train":
                TRAINED_SCALES[self.model] = self._scaling.scale

    def _renew_functions(self) -> None:
        """Drops Keras' own traces, which refer to the variables where they were."""
        for mode in PHASES:
            if old := getattr(self.model, f"{mode}_function", None):
                models.make_function_again(self.model, mode)
                if old is self._unguarded.get(mode):
                    self._unguarded[mode] = getattr(self.model, f"{mode}_function")


def callbacks_in(arguments: dict[str, Any]) -> list[Callback]:
    """Returns those among the arguments of `fit`, `evaluate` or `predict`, as a flat list."""
    callbacks = arguments.get("callbacks") or []
    return list(tf.nest.flatten(getattr(callbacks, "callbacks", callbacks)))


def guard_in(arguments: dict[str, Any]) -> OOMGuard | None:
    return next((it for it in callbacks_in(arguments) if isinstance(it, OOMGuard)), None)


def _replace_once(model: Model, name: str, replacement: Function) -> None:
    # Through the instance's dictionary: Keras tracks what is assigned to a model, slowly.
    attributes: dict[str, Function] = model.__dict__
    unguarded, maker = attributes[name], f"make_{name}"

    def step_aside() -> None:
        del attributes[maker]
        if attributes[name] is call:
            attributes[name] = unguarded

    def call(source: Any) -> Any:
        step_aside()
        return replacement(source)

    def make(*args: Any, **kwargs: Any) -> Any:
        """Every later run starts here, should this one be interrupted before its call."""
        step_aside()
        return getattr(model, maker)(*args, **kwargs)

    attributes.update({name: call, maker: make})
