"""Choosing how far to shrink an Estimator's images, without harming its checkpoints."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from oomguard._compat.tensorflow import estimator as private
from oomguard._images.scale import CannotDownscaleError, Scale, choose_scale
from oomguard._integrations.tf1.costs import GraphPlanner
from oomguard._integrations.tf1.resizing import Resizing
from oomguard._sizes import format_size

_SEARCH_STEPS = 7

# Estimators whose checkpoints have the shapes that smaller images give.
KEPT_SCALES: WeakKeyDictionary[Any, Scale] = WeakKeyDictionary()

_Shapes = dict[str, list[int]]


class Downscaler:
    """Tries image sizes on graphs that never run.

    Args:
        graph: The model at full size.
        build: Returns the planner for the model at another.
    """

    def __init__(
        self,
        estimator: Any,
        input_fn: Any,
        config: Any,
        min_scale: float,
        graph: tf.Graph,
        build: Callable[[Resizing], GraphPlanner],
    ) -> None:
        self._estimator, self._input_fn, self._config = estimator, input_fn, config
        self._min_scale, self._build = min_scale, build
        self._full_shapes = self._shapes = _shapes_in(graph)
        self._resizing: Resizing | None = None

    def shrink(self, by: float, most_pieces: int, began_afresh: bool) -> Resizing:
        """Returns the largest size under `by` times the last that should fit, or the smallest.

        Args:
            began_afresh: Whether `model_dir` had no checkpoint before this run.

        Raises:
            CannotDownscaleError: No smaller size is allowed, safe and of use.
        """
        now = self._resizing.scale.factor if self._resizing else 1.0
        low, high = self._min_scale, now * by
        best, planner = self._near(low, now)
        if not planner.variables_fit:
            height, width = best.scale.size
            size = format_size(planner.variables.on_device)
            raise CannotDownscaleError(f"at {height}×{width}, weights and slots still take {size}")

        checkpoint = self._estimator.latest_checkpoint()
        # An Estimator saves its initial weights ahead of the first step, which then fails.
        is_disposable = checkpoint and began_afresh and checkpoint.endswith("-0")
        saved = (
            dict(tf.train.list_variables(checkpoint)) if checkpoint and not is_disposable else {}
        )
        for _ in range(_SEARCH_STEPS if low < high else 0):
            middle = (low + high) / 2
            with suppress(CannotDownscaleError):
                resizing, sized = self._near(middle, now)
                # Staying within the checkpoint's shapes finds the size that an earlier run chose.
                if sized.is_comfortable(most_pieces) and not _outgrows(sized.graph, saved):
                    best, planner, low = resizing, sized, middle
                    continue
            high = middle

        shapes = _shapes_in(planner.graph)
        for name, shape in shapes.items():
            if saved and shape not in (self._shapes.get(name), saved.get(name)):
                raise CannotDownscaleError(
                    f"that would change the shape of `{name}`, which {checkpoint} holds. "
                    "Train in a new `model_dir`, or resize them in `input_fn`"
                )
        if is_disposable and shapes != self._shapes:
            tf.io.gfile.remove(os.path.join(self._estimator.model_dir, "checkpoint"))
            tf.compat.v1.train.remove_checkpoint(checkpoint)
        self._resizing, self._shapes = best, shapes
        return best

    def keep_checkpoints_loadable(self) -> None:
        """Has the estimator go on shrinking images, if its weights now fit no other size."""
        reshaped = self._shapes != self._full_shapes
        if self._resizing and reshaped and self._estimator.latest_checkpoint():
            private.keep_model_calls_through(self._estimator, self._resizing.call_model)
            KEPT_SCALES[self._estimator] = self._resizing.scale

    def _near(self, factor: float, now: float) -> tuple[Resizing, GraphPlanner]:
        built = []

        def objection(scale: Scale) -> str | None:
            if scale.factor >= now:
                return f"min_scale={self._min_scale} allows no smaller size"
            resizing = Resizing(scale, self._sample)
            try:
                built.append((resizing, self._build(resizing)))
            except ValueError:
                return "`model_fn` takes no smaller images"
            return None

        choose_scale(self._sample, factor, self._min_scale, objection)
        return built[0]

    @cached_property
    def _sample(self) -> tuple[Any, Any]:
        """The first batch, as eager tensors on the host, with None for what is not dense."""
        with tf.Graph().as_default():
            tf.compat.v1.train.get_or_create_global_step()
            features, labels, hooks = private.input_of(self._estimator, self._input_fn)
            leaves = tf.nest.flatten((features, labels))
            dense = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)}
            with tf.compat.v1.train.SingularMonitoredSession(hooks, config=self._config) as session:
                values = session.raw_session().run(dense)
        with private.eagerly(), tf.device("CPU"):
            eager = [tf.constant(values[i]) if i in values else None for i in range(len(leaves))]
        return tf.nest.pack_sequence_as((features, labels), eager)


def _shapes_in(graph: tf.Graph) -> _Shapes:
    variables = graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    return {variable.name.partition(":")[0]: variable.shape.as_list() for variable in variables}


def _outgrows(graph: tf.Graph, saved: _Shapes) -> bool:
    shapes = _shapes_in(graph).items()
    return any(math.prod(shape) > math.prod(saved.get(name, shape)) for name, shape in shapes)
