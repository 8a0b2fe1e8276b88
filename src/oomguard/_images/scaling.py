"""The image size in force for a run, shared by training and validation."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._images.scale import CannotDownscaleError, Scale, choose_scale, inspect_images
from oomguard._report import Report, record, record_caveat

_NEEDS_A_BUILDER = (
    "the model takes one size. Pass a builder, `build(input_shape)`, in its place, which can be "
    "called again until the first step has run, unless `x` is a generator"
)


class RebuildSmallerError(Exception):
    """The model takes only one size, but its builder can be called for another.

    Attributes:
        for_weights: Whether only fewer weights would help.
    """

    def __init__(self, factor: float, for_weights: bool) -> None:
        super().__init__(factor, for_weights)
        self.factor, self.for_weights = factor, for_weights


class Scaling:
    """Applies the scale, and lowers it on request.

    Args:
        phase: The only phase that may lower it. Validation follows training.
        obstacle: Why the model's inputs may not be images, whatever their shape.
        can_rebuild: Whether the model came from a builder.
    """

    def __init__(
        self,
        report: Report,
        min_scale: float,
        phase: str,
        scale: Scale | None = None,
        *,
        obstacle: str | None = None,
        can_rebuild: bool = False,
    ) -> None:
        self._report, self._min_scale, self._phase = report, min_scale, phase
        self._obstacle, self._can_rebuild = obstacle, can_rebuild
        self._refusal: str | None = None
        self.scale = scale
        if scale:
            report.scale, report.image_size = scale.factor, scale.size

    def apply(self, data: Any) -> Any:
        return self.scale.apply(data) if self.scale else data

    def shrink(
        self, phase: str, data: Any, by: float, trace: Callable[[Any], None], finished: int
    ) -> bool:
        """Lowers the scale `by` a factor, if allowed, to a size on which `trace` succeeds."""
        if self._min_scale == 1 or phase != self._phase:
            return False
        current = self.scale
        now = current.factor if current else 1.0
        model_objected = False

        def objection(scale: Scale) -> str | None:
            nonlocal model_objected
            if scale.factor >= now:
                return f"min_scale={self._min_scale} allows no smaller size"
            self.scale = scale
            try:
                trace(scale.apply(data))
            except (ValueError, tf.errors.OpError) as error:
                if not is_out_of_memory(error):
                    self.scale, model_objected = current, True
                    return "the model takes no smaller images"
            return None

        try:
            if self._obstacle:
                raise CannotDownscaleError(self._obstacle)
            choose_scale(data, now * by, self._min_scale, objection)
        except CannotDownscaleError as refusal:
            if model_objected:
                self.rebuild_if_possible(phase, by, finished)
            self._refusal = _NEEDS_A_BUILDER if model_objected else str(refusal)
            return False
        self.announce("the smallest piece does not fit", phase=phase, step=finished)
        return True

    def rebuild_if_possible(
        self, phase: str, by: float, finished: int, *, for_weights: bool = False
    ) -> None:
        """Asks the builder for a smaller model, if there is one and nothing has been trained."""
        is_allowed = self._min_scale < 1 and (self.scale or not self._obstacle)
        if is_allowed and self._can_rebuild and phase == self._phase and finished == 0:
            now = self.scale.factor if self.scale else 1.0
            raise RebuildSmallerError(now * by, for_weights) from None

    def announce(self, reason: str, *, phase: str = "setup", step: int = 0) -> None:
        assert self.scale
        self._report.scale, self._report.image_size = self.scale.factor, self.scale.size
        sizes = " to ".join(f"{h}×{w}" for h, w in (self.scale.original, self.scale.size))
        record(
            self._report,
            "downscale",
            f"{reason}; shrinking images from {sizes}",
            phase=phase,
            step=step,
        )
        record_caveat(self._report, "the images are downscaled", phase=phase, step=step)

    def advice(self, data: Any) -> list[str]:
        """What to tell a user whose run ends although, or because, this remedy exists."""
        if self._refusal:
            return [f"The images were not downscaled further: {self._refusal}."]
        try:
            inspect_images(data)
        except CannotDownscaleError:
            return []
        if self._min_scale < 1 or self._obstacle:
            return []
        return ["Allow smaller images, with Policy(min_scale=0.5) for example."]
