"""Predicting whether a TF1 graph's step fits, and in how many pieces."""

import math
from functools import cached_property

import tensorflow as tf

from oomguard._footprint.estimate import estimate
from oomguard._footprint.result import Footprint
from oomguard._integrations.tf1.checks import GraphVariables
from oomguard._messages import logger
from oomguard._planning import sizes as ladder
from oomguard._policy import Policy

# Gradients, their sums and an update's temporaries, in copies of the gradients.
_COPIES_WITHOUT_ESTIMATE = 4


class GraphPlanner:
    """Sizes a graph that takes whole batches against the bytes `available` on `device`.

    Args:
        keeps_constants: Whether the session will initialise the slots from folded constants.
    """

    def __init__(
        self,
        graph: tf.Graph,
        batch_size: int | None,
        device: str,
        available: int,
        policy: Policy,
        keeps_constants: bool,
    ) -> None:
        self.graph, self.available = graph, available
        self.variables = GraphVariables(graph, device)
        self.batch_size, self._policy = batch_size, policy
        # The footprint counts variables that are on other devices, and leaves out constants.
        constants = self.variables.constants if keeps_constants else 0
        self._correction = constants - self.variables.elsewhere
        # Constants are folded on the CPU, where a failure to allocate one ends the process.
        self._least = self.variables.on_device + (0 if "GPU" in device else constants)
        self._budget = int(available * (1 - policy.headroom))

    @property
    def variables_fit(self) -> bool:
        return self._least <= self.available

    @property
    def room(self) -> int:
        """What the variables and their gradients leave."""
        return max(self.available - self.variables.on_device - self.variables.sizes.gradients, 0)

    @property
    def peak(self) -> int:
        """What a whole batch needs. It is 0 if unknown, which leaves it to a real allocation."""
        return self._footprint.peak + self._correction if self._footprint else 0

    def fewest_pieces(self, most: int) -> int | None:
        """Returns the smallest count, 1 included, that is expected to fit with headroom."""
        return 1 if self.peak <= self._budget else self._pieces_beside_sums(most)

    def _pieces_beside_sums(self, most: int) -> int | None:
        assert self._footprint
        sums = self.variables.sizes.gradients if self._policy.accumulate else 0
        budget = max(self._budget - self._correction - sums, 0)
        size, largest = self._footprint.batch_size, self._footprint.max_batch_size(budget)
        fixed = self.variables.sizes.total
        if not self._footprint.activations and self._footprint.peak > fixed:
            # The batch comes from no iterator or queue, so the estimate cannot vary its size.
            largest = max(budget - fixed, 0) * size // (self._footprint.peak - fixed)
        count = math.ceil(size / largest) if largest else None
        return count if count and count <= most else None

    def is_comfortable(self, most: int) -> bool:
        """Whether training is expected to fit in `most` pieces or fewer."""
        # Room for the sums is kept even if a batch fits whole: a scale cannot be changed later.
        if self._footprint:
            return self._pieces_beside_sums(most) is not None
        copies = _COPIES_WITHOUT_ESTIMATE * self.variables.sizes.gradients
        return self.variables.on_device + copies <= self._budget

    def whole_may_fit(self, size: int, piece: int) -> bool:
        """Whether the sums of gradients could be why a piece failed, and the batch would not."""
        free = self.available - self.variables.on_device
        return ladder.stock_may_fit(size, piece, free, self.variables.sizes.gradients)

    @cached_property
    def _footprint(self) -> Footprint | None:
        try:
            return estimate(self.graph, batch_size=self.batch_size) if self.batch_size else None
        except Exception:
            logger.debug("could not estimate the step's memory", exc_info=True)
            return None
