"""The costs of a model that does not exist yet, from a count of its variables."""

from collections.abc import Callable

from oomguard._footprint.variables import Variables
from oomguard._planning.memory import FINAL_SIZE_UNCERTAINTY, Costs, StepPeak
from oomguard._planning.plan import Plan

# What an update takes besides the gradients, in copies of the largest layer's.
_UPDATE_TEMPORARIES = 3


class CountedCosts(Costs):
    """Sizes plans from a count of the `variables` at each scale, and one figure for the step."""

    def __init__(self, variables: Callable[[float], Variables], activations: int | None) -> None:
        self._at, self._activations = variables, activations

    def variables(self, plan: Plan) -> int:
        variables = self._at(plan.scale)
        return variables.total - variables.gradients - plan.offload.slot_bytes

    def slot_sizes(self, plan: Plan) -> list[int]:
        return [self._at(plan.scale).optimizer_slots]

    def host(self, plan: Plan) -> int:
        return plan.offload.slot_bytes

    def step(self, plan: Plan) -> StepPeak | None:
        if self._activations is None:
            return None
        gradients_and_sums = self._gradients(plan) * (2 if plan.guarded else 1)
        activations = self._activations * plan.scale**2 * FINAL_SIZE_UNCERTAINTY
        return StepPeak(gradients_and_sums + round(activations))

    def update(self, plan: Plan) -> int:
        temporaries = _UPDATE_TEMPORARIES * self._largest(plan) if plan.guarded else 0
        slots = self._at(plan.scale).optimizer_slots
        # The slots of one layer at a time come back for its update.
        fetched = self._largest(plan) * slots // max(self._at(plan.scale).gradients, 1)
        return self._gradients(plan) + temporaries + (fetched if plan.offload else 0)

    def freed_early(self, plan: Plan) -> int:
        return self._at(plan.scale).gradients - self._largest(plan)

    def _gradients(self, plan: Plan) -> int:
        """Once the model exists, its gradients can follow its slots to the host."""
        return self._largest(plan) if plan.offload else self._at(plan.scale).gradients

    def _largest(self, plan: Plan) -> int:
        return max((layer.gradients for layer in self._at(plan.scale).layers), default=0)
