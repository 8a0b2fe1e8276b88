"""Putting a guarded step's decisions into words, one line each."""

import logging
from collections.abc import Sequence

from oomguard._errors import OutOfMemoryError
from oomguard._execution.batch import Batch
from oomguard._execution.routing import Route
from oomguard._execution.step import Step
from oomguard._execution.stop import final_error
from oomguard._images.scaling import Scaling
from oomguard._planning import sizes as ladder
from oomguard._report import Report, record, record_caveat
from oomguard._sizes import format_size

_MOST_SHAPES = 1024


class Narrator:
    """Keeps the report for one step.

    Attributes:
        finished: How many batches have run.
    """

    def __init__(self, step: Step, report: Report, scaling: Scaling | None) -> None:
        self._step, self._report, self._scaling = step, report, scaling
        self.finished = self._largest_batch = 0
        self._failed_size: int | None = None
        self._pieces_by_shape: dict[object, int] = {}
        self._planned_counts: set[int] = set()
        self._said_recovery_is_off = False

    def say(self, action: str, message: str, level: int = logging.WARNING) -> None:
        if self._step.replica:
            message = f"{self._step.replica}: {message}"
        record(
            self._report, action, message, phase=self._step.phase, step=self.finished, level=level
        )

    def caveats(self, caveats: Sequence[str]) -> None:
        for caveat in caveats:
            record_caveat(self._report, caveat, phase=self._step.phase, step=self.finished)

    def recovery_is_off(self, reason: str) -> None:
        if not self._said_recovery_is_off:
            self._said_recovery_is_off = True
            self.say("stock", f"running the stock step, with recovery off: {reason}")

    def failed(self, route: Route, batch: Batch) -> None:
        self._failed_size = ladder.piece_size(batch.size, route.pieces)

    def route_taken(self, route: Route, batch: Batch) -> None:
        """Says how a batch will run, unless that is as before or as the user asked."""
        size = ladder.piece_size(batch.size, route.pieces)
        cut = f"{route.pieces} pieces of {size}" if route.pieces > 1 else "one piece"
        failed_size, self._failed_size = self._failed_size, None
        if len(self._pieces_by_shape) == _MOST_SHAPES:
            self._pieces_by_shape.clear()
        before = self._pieces_by_shape.get(batch.shapes, 1)
        self._pieces_by_shape[batch.shapes] = route.pieces

        if route.stock:
            copy = format_size(route.program.safety_bytes)
            self.recovery_is_off(f"there is no room for the {copy} that undoing a failure needs")
        elif route.program.waits_for_peers:
            self.recovery_is_off(str(route.program.unsplittable))
        elif failed_size:
            self.say(
                "split",
                f"out of memory at a size of {failed_size}; running the batch again as {cut}",
            )
        elif route.pieces < before:
            self.say(
                "grow",
                f"there is room again; running batches of {batch.size} as {cut}",
                logging.INFO,
            )
        elif route.pieces > before and route.pieces not in self._planned_counts:
            # Inputs of varying length would otherwise make a line for each shape.
            reason = "is no smaller than one that ran out of memory"
            if not route.avoids_a_failure:
                need, free = format_size(route.whole_need), format_size(route.available)
                reason = f"needs about {need} with {free} free"
            self.say("plan", f"a batch of {batch.size} {reason}; running it as {cut}", logging.INFO)
        self._planned_counts.add(route.pieces)

        # Validation has sizes of its own, and a short last batch says nothing about the memory.
        is_largest = batch.bytes >= self._largest_batch
        if is_largest and not self._step.is_validation:
            self._largest_batch, self._report.piece_size = batch.bytes, size

    def downscaled(self) -> None:
        self._failed_size, self._largest_batch = None, 0

    def stop(
        self,
        cause: BaseException | None,
        route: Route | None,
        batch: Batch | None,
        *,
        intact: bool = True,
    ) -> OutOfMemoryError:
        """Returns the final error, with what else could have been allowed."""
        facts, advice = self._step.sizes(), []
        if route and batch:
            facts["piece_size"] = size = ladder.piece_size(batch.size, route.pieces)
            if max(route.need, route.update_need) > route.available:
                need = max(route.need, route.update_need)
                facts["activations"] = max(need - facts.get("gradients", 0), 0)
            if reason := route.program.unsplittable or batch.unsplittable:
                advice.append(f"Lower the batch size yourself. It cannot be split: {reason}.")
            elif size > 1 and route.pieces == route.most_pieces:
                advice.append("Allow smaller pieces, with a lower Policy(min_batch_size=...).")
            if self._scaling and not route.program.has_peers:
                advice += self._scaling.advice(batch.data)
            elif self._scaling:
                advice.append("Images are not downscaled across replicas: resize them yourself.")
        return final_error(
            cause,
            self._report,
            device=self._step.device,
            advice=advice,
            weights_intact=intact,
            phase=self._step.phase,
            step=self.finished,
            **facts,
        )
