"""Describing a builder's model to the planner, before any of its weights exists."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import tensorflow as tf

from oomguard._devices.memory import measure
from oomguard._execution.batch import Batch
from oomguard._execution.offload.building import COPIES_IN_AN_INITIALISER
from oomguard._execution.offload.slots import spare_host_memory, why_not_offload_from
from oomguard._footprint.batches import BatchSpecs, describe
from oomguard._footprint.breakdown import DEFAULT_BATCH
from oomguard._footprint.counted_costs import CountedCosts
from oomguard._footprint.model import estimate_model
from oomguard._footprint.result import Footprint
from oomguard._footprint.variables import (
    Variables,
    build_hollow,
    input_shape_of,
    size_builder,
)
from oomguard._images.scale import Scale
from oomguard._images.scaling import Scaling
from oomguard._integrations.keras.forecast import planning
from oomguard._integrations.keras.sample import Sample
from oomguard._planning.advice import advise, to_advise
from oomguard._planning.changes import Deadline, least_budget
from oomguard._planning.memory import FINAL_SIZE_UNCERTAINTY, MemoryModel
from oomguard._planning.plan import Advice, StepTraits
from oomguard._planning.situation import Situation
from oomguard._policy import Policy
from oomguard._report import Reporter
from oomguard._types import Builder, Nest


class UnbuiltModel:
    """The model that `build` would make for batches like `sample`.

    Attributes:
        variables: Returns the sizes of its variables at a scale. None stands for the full size.
    """

    def __init__(
        self, build: Builder, sample: Sample, policy: Policy, scaling: Scaling, reporter: Reporter
    ) -> None:
        self._build, self._sample, self._policy = build, sample, policy
        self._scaling, self._reporter = scaling, reporter
        self.variables = cache(self._size)

    def situation(self) -> Situation:
        device, size, batch = measure(), self._policy.min_batch_size, self._sample.batch
        # A batch of the smallest size stands for any: micro-batches can take care of the rest.
        traits = StepTraits(
            batch_size=size,
            can_run_unguarded=True,
            why_not_offload=why_not_offload_from(device.device),
            why_not_downscale=self._scaling.why_not_downscale(batch),
            host_budget=measure("CPU:0").available if "GPU" in device.device else None,
        )
        costs = CountedCosts(self._variables_near, self._activations)
        costs.host_budget = spare_host_memory()
        memory = MemoryModel(costs, size, self._policy.headroom)
        return Situation((), memory, device.available, traits, self._policy)

    def can_stream(self, budget: int) -> bool:
        """Whether the model trains at full size, however little of it the device holds."""
        policy, memory, variables = self._policy, measure(), self.variables(None)
        if not (policy.offload and policy.recompute) or policy.cpu_fallback:
            return False
        largest = max((layer.parameters for layer in variables.layers), default=0)
        return (
            not why_not_offload_from(memory.device)
            and 2 * variables.total <= spare_host_memory()  # An update gives each new memory.
            and ("GPU" in memory.device or COPIES_IN_AN_INITIALISER * largest < budget)
            and (self._activations or 0) * FINAL_SIZE_UNCERTAINTY < budget
        )

    def advise(self, now: Situation, given: dict[str, Any]) -> Advice:
        """Returns the advice for a `fit` with the `given` arguments.

        A count of the variables knows no activations, so the limit is planned for the traced step.
        """
        advice = advise(now)
        if not advice.budget or isinstance(given["x"], Iterator):  # Its batches have no known size.
            return advice._replace(budget=None)
        deadline, rough = Deadline(), advice.budget

        def plan_in(budget: int) -> object:
            is_built = budget >= rough or self.can_stream(budget)
            return is_built and deadline.ask(partial(forecast, with_margin=True), budget)

        try:
            batch = describe(given["x"], given.get("y"), given.get("batch_size"))
            asked = given.get("batch_size") or DEFAULT_BATCH
            size = batch.size or min(asked, len(tf.nest.flatten(given["x"])[0]))
            footprint = self._footprint(batch, size)
            with footprint._required_planning()(replace(self._policy, plan_ahead=True)) as forecast:
                least = least_budget(plan_in, now.budget, 2 * max(footprint.peak, rough))
        except Exception as error:
            self._reporter.no_estimate(error)
            return advice._replace(budget=None)
        held = int(size * Batch(self._sample.batch).sample_bytes) * ("CPU" in measure().device)
        return advice._replace(budget=least and to_advise(least[0], held))

    def objection(self, scale: Scale) -> str | None:
        """Returns why the model cannot be built at `scale`, if it cannot."""
        try:
            self.variables(scale)
        except ValueError as error:
            return f"the builder fails on smaller ones ({str(error).strip().splitlines()[0]})"
        return None

    def input_shape(self, scale: Scale | None) -> Nest:
        return input_shape_of(self._inputs(scale))

    def _footprint(self, batch: BatchSpecs, size: int) -> Footprint:
        source = partial(build_hollow, self._build, self.input_shape(None))
        return estimate_model(source, self._build, batch, size, False, partial(planning, source))

    def _variables_near(self, factor: float) -> Variables:
        if factor == 1:
            return self.variables(None)
        return self.variables(self._scaling.nearest(self._sample.batch, factor, self.objection))

    @cached_property
    def _activations(self) -> int | None:
        """What the smallest micro-batch takes at full size, if smaller images may be needed."""
        if self._policy.min_scale == 1:
            return None
        x, y, *_ = *self._sample.batch, None
        size = self._policy.min_batch_size
        try:
            footprint = self._footprint(describe(x, y, size), size)
            free = int(measure().available / FINAL_SIZE_UNCERTAINTY)
            may_help = self._policy.recompute and self._policy.offload and footprint.peak > free
            is_saved = may_help and footprint.plan(free)
            return None if is_saved else footprint.activations
        except Exception as error:
            self._reporter.no_estimate(error)
            return None

    def _size(self, scale: Scale | None) -> Variables:
        return size_builder(self._build, self._inputs(scale))

    def _inputs(self, scale: Scale | None) -> Nest:
        def shrunk(spec: tf.TensorSpec) -> tf.TensorSpec:
            if scale and spec.shape.rank == 4 and spec.shape[1:3] == scale.original:
                return tf.TensorSpec([None, *scale.size, spec.shape[3]], spec.dtype)
            return spec

        return tf.nest.map_structure(shrunk, self._sample.inputs)
