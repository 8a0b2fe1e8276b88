"""Sizing a builder's model before any weight exists, to choose its image size and its device."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from oomguard._devices.configure import ensure_configured
from oomguard._devices.memory import measure
from oomguard._errors import OutOfMemoryError
from oomguard._execution.stop import facts_of, final_error
from oomguard._footprint.estimate import estimate
from oomguard._footprint.variables import Variables, call_builder, size_builder
from oomguard._images.scale import CannotDownscaleError, Scale, choose_scale
from oomguard._images.scaling import RebuildSmallerError, Scaling
from oomguard._integrations.keras.callback import SCALES, OOMGuard
from oomguard._integrations.keras.sample import peek
from oomguard._messages import logger
from oomguard._policy import Policy
from oomguard._report import Report, record
from oomguard._sizes import format_size

# What an update takes besides the gradients, in copies of the largest layer's.
_UPDATE_TEMPORARIES = 3
# A built model's size is final, so it allows for gaps in the pool that open up in later steps.
_FRAGMENTATION = 1.3
_SEARCH_STEPS = 7

_ON_CPU: "weakref.WeakSet[Any]" = weakref.WeakSet()


def placed(model: Any) -> AbstractContextManager[Any]:
    """Keeps the operations of a model that fell back to the CPU there, in later calls too."""
    return tf.device("CPU") if model in _ON_CPU else nullcontext()


class Building:
    """Turns a builder and `fit`'s arguments into a model that fits, or into the final error."""

    def __init__(
        self, build: Callable[[Any], Any], arguments: dict[str, Any], policy: Policy
    ) -> None:
        ensure_configured()
        self._build, self._policy, self._report = build, policy, Report()
        self._sample, self.arguments = peek(arguments)
        self._scale: Scale | None = None
        self._on_cpu = False
        self._plan()

    def model(self) -> Any:
        if self._scale:
            gc.collect()  # A larger model that did not fit may still hold its memory.
        with tf.device("CPU") if self._on_cpu else nullcontext():
            model = call_builder(self._build, self._input_shape(self._scale))
        if self._scale:
            SCALES[model] = self._scale
        if self._on_cpu:
            _ON_CPU.add(model)
        return model

    def guard(self) -> OOMGuard:
        # Starting again would skip the batches that a generator has already given.
        can_rebuild = not isinstance(self.arguments["x"], Iterator)
        return _BuildersGuard(self._policy, self._report, can_rebuild)

    def shrink(self, request: RebuildSmallerError) -> None:
        """Chooses a smaller size after a built model's step proved too large."""
        now = self._scale.factor if self._scale else 1.0
        variables = self._size(self._scale)
        try:
            scale = self._scale_near(request.factor)
            if scale.factor >= now:
                raise CannotDownscaleError(
                    f"min_scale={self._policy.min_scale} allows no smaller size"
                )
            if request.for_weights and self._size(scale).total >= variables.total:
                raise CannotDownscaleError("the model has as many weights for smaller ones")
        except CannotDownscaleError as refusal:
            raise self._refusal(variables, str(refusal)) from None
        self._adopt(scale, "the step does not fit")

    def _plan(self) -> None:
        gc.collect()  # A discarded model holds its memory until then.
        memory, may_shrink = measure(), self._policy.min_scale < 1
        try:
            variables = self._size(None)
            activations = self._activations() if may_shrink else 0
        except Exception:
            # The real call will show whether the builder is at fault.
            logger.debug("could not size the builder's model", exc_info=True)
            return
        budget = memory.available * (1 - self._policy.headroom)
        if _least(variables) <= memory.available and (
            not may_shrink or _comfortable(variables, activations) <= budget
        ):
            return

        free = format_size(memory.available)
        reason = (
            f"weights, slots and gradients take {format_size(variables.total)}, most of it in "
            f"`{variables.layers[0].name}`, with {free} free"
        )
        if activations > variables.total:
            reason = f"the smallest piece takes {format_size(activations)}, with {free} free"
        refusal = None
        if may_shrink:
            try:
                scale = self._largest_scale(activations * _FRAGMENTATION, budget, memory.available)
                self._adopt(scale, reason)
                return
            except CannotDownscaleError as error:
                refusal = str(error)
        if _least(variables) <= memory.available:
            return
        fits_host = "GPU" in memory.device and _least(variables) <= measure("CPU:0").available
        if not (fits_host and self._policy.cpu_fallback):
            raise self._refusal(variables, refusal, fits_host=fits_host)
        self._on_cpu = True
        record(self._report, "cpu", f"{reason}; training on the CPU, which is much slower")

    def _largest_scale(self, activations: float, budget: float, available: int) -> Scale:
        low, high = self._policy.min_scale, 1.0
        best = self._scale_near(low)
        smallest = self._size(best)
        if _least(smallest) > available:
            height, width = best.size
            raise CannotDownscaleError(
                f"at {height}×{width}, the model still takes {format_size(smallest.total)}"
            )
        for _ in range(_SEARCH_STEPS):
            middle = (low + high) / 2
            try:
                scale = self._scale_near(middle)
            except CannotDownscaleError:
                scale = None
            if scale and _comfortable(self._size(scale), activations * scale.factor**2) <= budget:
                best, low = scale, middle
            else:
                high = middle
        return best

    def _scale_near(self, factor: float) -> Scale:
        def objection(scale: Scale) -> str | None:
            try:
                self._size(scale)
            except ValueError as error:
                return f"the builder fails on smaller ones ({str(error).strip().splitlines()[0]})"
            return None

        return choose_scale(self._sample.batch, factor, self._policy.min_scale, objection)

    def _adopt(self, scale: Scale, reason: str) -> None:
        self._scale = scale
        Scaling(self._report, self._policy.min_scale, "train", scale).announce(reason)

    def _activations(self) -> int:
        """What the smallest piece takes at full size."""
        x, y, *_ = *self._sample.batch, None
        return estimate(self._build, x, y, self._policy.min_batch_size).activations

    def _size(self, scale: Scale | None) -> Variables:
        return size_builder(self._build, self._input_shape(scale), self._inputs(scale))

    def _inputs(self, scale: Scale | None) -> Any:
        if scale is None:
            return self._sample.inputs

        def shrunk(spec: tf.TensorSpec) -> tf.TensorSpec:
            if spec.shape.rank == 4 and spec.shape[1:3] == scale.original:
                return tf.TensorSpec([None, *scale.size, spec.shape[3]], spec.dtype)
            return spec

        return tf.nest.map_structure(shrunk, self._sample.inputs)

    def _input_shape(self, scale: Scale | None) -> Any:
        return tf.nest.map_structure(lambda spec: tuple(spec.shape[1:]), self._inputs(scale))

    def _refusal(
        self, variables: Variables, why_not_smaller: str | None, *, fits_host: bool = False
    ) -> OutOfMemoryError:
        advice = Scaling(self._report, self._policy.min_scale, "train").advice(self._sample.batch)
        if why_not_smaller:
            advice = [f"The images were not downscaled: {why_not_smaller}."]
        if fits_host:
            advice.append("Train in host memory, slowly, with Policy(cpu_fallback=True).")
        return final_error(None, self._report, advice=advice, **facts_of(variables, None))


class _BuildersGuard(OOMGuard):
    """Continues the report of the building, and can ask for a smaller model."""

    def __init__(self, policy: Policy, report: Report, can_rebuild: bool) -> None:
        super().__init__(policy)
        self.report, self._can_rebuild = report, can_rebuild

    def _new_report(self) -> Report:
        return self.report


def _least(variables: Variables) -> int:
    """What no way of training can do without."""
    largest = max((layer.gradients for layer in variables.layers), default=0)
    return variables.parameters + variables.optimizer_slots + largest


def _comfortable(variables: Variables, activations: float) -> float:
    """What a guarded step takes, in its update or in a piece."""
    largest = max((layer.gradients for layer in variables.layers), default=0)
    return variables.total + max(_UPDATE_TEMPORARIES * largest, variables.gradients + activations)
