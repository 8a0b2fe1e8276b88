"""Predicting whether a TF1 graph's step fits, and in how many pieces."""

from functools import cached_property

import tensorflow as tf

from oomguard._footprint.estimate import estimate
from oomguard._footprint.result import Footprint
from oomguard._log import logger
from oomguard._policy import Policy
from oomguard._recovery import ladder
from oomguard._recovery.graph_checks import GraphVariables

# Gradients, their sums and an update's temporaries, in copies of the gradients.
_COPIES_WITHOUT_ESTIMATE = 4


class GraphPlanner:
    """Sizes a graph that takes whole batches against the bytes `available` on `device`."""

    def __init__(
        self, graph: tf.Graph, batch_size: int | None, device: str, available: int, policy: Policy
    ) -> None:
        self.graph, self.available = graph, available
        self.variables = GraphVariables(graph, device)
        self._batch_size, self._policy = batch_size, policy
        self._budget = int(available * (1 - policy.headroom))

    @property
    def variables_fit(self) -> bool:
        return self.variables.on_device <= self.available

    @property
    def peak(self) -> int:
        """What a whole batch needs. It is 0 if unknown, which leaves it to a real allocation."""
        return self._footprint.peak - self.variables.elsewhere if self._footprint else 0

    def fewest_pieces(self, most: int) -> int | None:
        """Returns the smallest count, 1 included, that is expected to fit with headroom."""
        if self.peak <= self._budget or not self._footprint:
            return 1
        sums = self.variables.sizes.gradients if self._policy.accumulate else 0
        room = max(self._budget + self.variables.elsewhere - sums, 0)
        largest = self._footprint.max_batch_size(room)
        return ladder.fewest_pieces(self._footprint.batch_size, most, lambda size: size <= largest)

    def is_comfortable(self, most: int) -> bool:
        """Whether training is expected to fit in `most` pieces or fewer."""
        if self._footprint:
            return self.fewest_pieces(most) is not None
        copies = _COPIES_WITHOUT_ESTIMATE * self.variables.sizes.gradients
        return self.variables.on_device + copies <= self._budget

    def whole_may_fit(self, size: int, piece: int) -> bool:
        """Whether the sums of gradients could be why a piece failed, and the batch would not."""
        room = self.available - self.variables.on_device
        return ladder.stock_may_fit(size, piece, room, self.variables.sizes.gradients)

    @cached_property
    def _footprint(self) -> Footprint | None:
        try:
            return estimate(self.graph, batch_size=self._batch_size) if self._batch_size else None
        except Exception:
            logger.debug("could not estimate the step's memory", exc_info=True)
            return None
