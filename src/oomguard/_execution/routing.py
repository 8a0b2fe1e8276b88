"""Deciding how a batch of some shape is to run, from estimates and from past failures."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.rollback import size_of
from oomguard._planning import sizes as ladder
from oomguard._policy import Policy

# No built-in optimizer's update needs more than this many times the gradients' size.
_UPDATE_BOUND = 8
# A job is refused on an estimate alone only if this share of it does not fit either.
_BENEFIT_OF_DOUBT = 0.8
_LITTLE_MORE = 1.05
# A step that takes less of the free memory says little about one that fills it.
_TELLING_SHARE = 1 / 16

_Shapes = list[tuple[int, ...]]


@dataclass
class Route:
    """How batches of one shape run.

    Attributes:
        pieces: How many to cut the batch into.
        accumulate: Whether they make one update, or one each.
        need: The estimate for a piece, in bytes; 0 if there is none.
        whole_need: The estimate for the uncut batch.
        update_need: The estimate for the update, where it could matter.
        available: What was free for the step when this was decided.
        avoids_a_failure: Whether a failure, and not only an estimate, rules out the uncut batch.
        stock: Whether they run unguarded, for want of room for the guard.
        runs: How many batches have taken this route.
    """

    program: Executor
    pieces: int
    most_pieces: int
    accumulate: bool
    available: int
    need: int = 0
    whole_need: int = 0
    update_need: int = 0
    avoids_a_failure: bool = False
    stock: bool = False
    runs: int = 0

    @property
    def is_worth_trying_stock(self) -> bool:
        """Whether the stock step may fit, since it can free each gradient as it is applied."""
        sizes = [size_of([weight]) for weight in self.program.piece.weights]
        saved = sum(sizes) - max(sizes, default=0)
        if max(self.need, self.update_need) <= self.available < self.whole_need - saved:
            return False
        return (self.update_need - saved) * _BENEFIT_OF_DOUBT <= self.available


@dataclass
class Router:
    """Remembers what failed and what was planned. It runs nothing."""

    policy: Policy
    failures: list[ladder.Failure] = field(default_factory=list)
    _fits_whole: dict[Executor, tuple[_Shapes, int]] = field(default_factory=dict)

    def route(self, program: Executor, batch: Batch, available: int) -> Route:
        step, policy = program.step, self.policy
        whole_only = program.unsplittable or batch.unsplittable
        most = 1 if whole_only else ladder.most_pieces(batch.size, policy.min_batch_size)
        route = Route(program, 1, most, accumulate=True, available=available)
        route.avoids_a_failure = any(
            f.rules_out(batch.size, _sample_bytes(batch)) for f in self.failures
        )
        if step.eager and (whole_only or not route.avoids_a_failure):
            return route

        # Peers would wait for ever for updates that one of them does not make.
        wanted = policy.accumulate or step.has_peers or step.phase != "train"
        route.accumulate = wanted and not program.piece.updates_by_itself
        if not step.eager:
            self._plan(route, batch)
        route.pieces = ladder.avoiding(
            self.failures, batch.size, _sample_bytes(batch), route.pieces, most
        )
        if route.whole_need:
            route.need = self._need(route, batch, ladder.piece_size(batch.size, route.pieces))
        return route

    def note_failure(self, batch: Batch, pieces: int, available: int) -> None:
        samples = ladder.piece_size(batch.size, pieces)
        self.failures.append(ladder.Failure(samples, _sample_bytes(batch), available))
        self._fits_whole.clear()

    def forget_eased_failures(self, available: int) -> None:
        self.failures = ladder.still_relevant(self.failures, available)

    def learn(self, route: Route, batch: Batch, measured: int) -> None:
        """Corrects later estimates by what `batch` really took on `route`."""
        is_telling = max(measured, route.need) >= route.available * _TELLING_SHARE
        # Otherwise the peak was the update's, and says nothing of the pieces.
        if is_telling and measured > route.update_need:
            # Not `route.need`, which lacks what other routes have taught since.
            estimated = self._need(route, batch, ladder.piece_size(batch.size, route.pieces))
            route.program.planner.learn(estimated, measured)
            self._fits_whole.pop(route.program, None)

    def _plan(self, route: Route, batch: Batch) -> None:
        program, planner = route.program, route.program.planner
        if program.gradient_bytes * _UPDATE_BOUND > route.available and not program.has_peers:
            route.update_need = planner.update(batch)
        shapes = batch.shapes_at(batch.size)
        if not self.policy.plan_ahead or self._surely_fits(route, shapes):
            return

        budget = self._budget(route)
        route.whole_need = self._placed_need(route, batch, batch.size)
        if not route.whole_need or (route.whole_need <= budget and not route.avoids_a_failure):
            self._fits_whole[program] = shapes, route.whole_need
            return

        def fewest_within(limit: float, need: Callable[[Route, Batch, int], int]) -> int | None:
            guess = max(math.ceil(route.whole_need / max(limit, 1)), 2)
            return ladder.fewest_pieces(
                batch.size,
                route.most_pieces,
                lambda size: need(route, batch, size) <= limit,
                guess,
            )

        fewest = fewest_within(budget, self._placed_need)
        must_split = (
            route.avoids_a_failure or self._need(route, batch, batch.size) > route.available
        )
        if fewest is None and must_split:
            # No piece leaves the headroom. Take the largest that adds little to the smallest.
            floor = self._need(route, batch, ladder.piece_size(batch.size, route.most_pieces))
            limit = max(floor, min(floor * _LITTLE_MORE, route.available))
            fewest = fewest_within(limit, self._need)
        route.pieces = fewest or 1

    def _surely_fits(self, route: Route, shapes: _Shapes) -> bool:
        """Whether an earlier estimate settles it, even if the need grows as attention's does."""
        if route.program not in self._fits_whole:
            return False
        earlier, need = self._fits_whole[route.program]
        growth = max(map(_growth, earlier, shapes), default=1)
        return growth == 1 or 0 < need * growth**2 <= route.available / 2

    def _need(self, route: Route, batch: Batch, size: int) -> int:
        accumulated = size < batch.size and route.accumulate
        return route.program.planner.need(batch, size, accumulated=accumulated)

    def _placed_need(self, route: Route, batch: Batch, size: int) -> int:
        """The need or, where one tensor would be handed all that is free, what prevents that."""
        need = self._need(route, batch, size)
        room = route.available if size == batch.size else self._budget(route)
        # No tensor is handed more than twice its size.
        if not room / 2 < need <= self._budget(route):
            return need
        accumulated = size < batch.size and route.accumulate
        pool = route.program.planner.least_pool(batch, size, accumulated=accumulated)
        return pool if pool > room else need

    def _budget(self, route: Route) -> float:
        return route.available * (1 - self.policy.headroom)


def _sample_bytes(batch: Batch) -> float:
    return batch.bytes / max(batch.size, 1)


def _growth(earlier: tuple[int, ...], shape: tuple[int, ...]) -> float:
    """How many times larger `shape` is, counting only the dimensions that grew."""
    return math.prod(max(new / max(old, 1), 1) for old, new in zip(earlier, shape, strict=True))
