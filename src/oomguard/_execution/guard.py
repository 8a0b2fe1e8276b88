"""The loop that sees a batch through: route it, run it, and on a shortage take the next remedy."""

import gc
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from oomguard._diagnosis.classify import is_out_of_memory, is_recoverable
from oomguard._errors import OutOfMemoryError
from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.microbatch.exactness import audit, find_summed_outputs
from oomguard._execution.microbatch.outputs import join_pieces
from oomguard._execution.monitor import Monitor
from oomguard._execution.reporter import Narrator
from oomguard._execution.routing import Route, Router
from oomguard._execution.step import Step
from oomguard._execution.stop import release_tensors
from oomguard._execution.update import UpdateCutShortError, cut_short_on_shortage
from oomguard._images.scaling import Scaling
from oomguard._planning import sizes as ladder
from oomguard._policy import Policy

_MOST_ROUTES = 1024
_RUNS_WORTH_A_TRACE = 10
# XLA compiles the step again for each size of piece, which a few pieces less do not repay.
_SHARE_WORTH_COMPILING = 2 / 3


class GuardedStep:
    """Runs `step` on one device, a batch at a time."""

    def __init__(
        self,
        step: Step,
        policy: Policy,
        monitor: Monitor,
        scaling: Scaling | None = None,
        programs: list[Executor] | None = None,
    ) -> None:
        """`programs` carries traces from one run to the next."""
        self.step = step
        self.narrator = Narrator(step, monitor.report, scaling)
        self._policy, self._monitor, self._scaling = policy, monitor, scaling
        self._router = Router(policy)
        self._programs = [] if programs is None else programs
        self._routes: dict[Hashable, Route] = {}

    def __call__(self, data: Any, variant: Hashable = None) -> Any:
        """Returns the step's outputs for `data`.

        Args:
            variant: Tells apart batches that differ in more than their shapes.
        """
        # Under plain halving, the size and the outputs of each piece that has made its update.
        done: list[tuple[int, Any]] = []
        is_retry = False
        while True:
            route = batch = None
            try:
                batch = Batch(self._scaling.apply(data) if self._scaling else data)
                key = (batch.shapes, variant)
                if (route := self._routes.get(key)) is None:
                    if not is_retry:  # Never within a batch, so that its attempts come to an end.
                        self._router.forget_eased_failures(self.available())
                    route = self._new_route(key, batch)
                    if self._remedy_ahead(route, data, batch):
                        continue
                outputs = self._run(route, batch, done)
            except UpdateCutShortError as error:
                self._monitor.report.failed_allocations += 1
                shortage = error.__cause__
                raise self.narrator.stop(shortage, route, batch, intact=False) from shortage
            except Exception as error:
                if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
                    raise
                self._monitor.report.failed_allocations += 1
                release_tensors(error)
                if not (
                    route and batch and is_recoverable(error) and self._remedy(route, data, batch)
                ):
                    raise self.narrator.stop(error, route, batch) from error
                is_retry = True
            else:
                self._follow_up(key, route, batch)
                return outputs

    def program_for(self, batch: Batch) -> Executor:
        return Executor.serving(self.step, batch, self._programs)

    @property
    def graph(self) -> tf.Graph:
        """The step as it was last traced, for display; empty if it never was."""
        traced = self._programs and not self.step.eager and self._programs[-1].piece.traced
        return traced.graph if traced else tf.Graph()

    def release(self) -> None:
        """Frees what is kept on the device from one step to the next."""
        for program in self._programs:
            program.release()

    def available(self) -> int:
        return self._monitor.read(self.step.device).available

    def check_room_for_slots(self, program: Executor) -> None:
        """Stops before allocating an optimizer's state that cannot fit."""
        # Sizing the slots takes a dry run, and hardly any optimizer has four for a weight.
        if not program.needs_slots() or 4 * program.gradient_bytes <= self.available():
            return
        gc.collect()
        if self.step.sizes().get("optimizer_slots", 0) > self.available():
            raise self.narrator.stop(None, None, None)

    def _new_route(self, key: Hashable, batch: Batch) -> Route:
        program = self.program_for(batch)
        if not self.step.eager:
            self.check_room_for_slots(program)
            program.build_slots()
        if len(self._routes) == _MOST_ROUTES:
            self._routes.clear()
        route = self._router.route(program, batch, self.available())
        if self.narrator.finished == 0 and (route.pieces > 1 or self._is_tight(route)):
            # A discarded model holds its memory until Python's collector gets round to it.
            gc.collect()
            route = self._router.route(program, batch, self.available())
        self._routes[key] = route
        return route

    def _run(self, route: Route, batch: Batch, done: list[tuple[int, Any]]) -> Any:
        program = route.program
        if route.runs == 0:
            self.narrator.route_taken(route, batch)
        elif route.runs == 1 and route.need:
            # The first run's peak includes compiling and autotuning. The second's is measured.
            self._monitor.read(self.step.device, new_peak=True)
        if route.stock:
            with cut_short_on_shortage():
                return program.stock(batch)
        if route.pieces == 1 and not done:
            if route.runs == _RUNS_WORTH_A_TRACE and batch.is_dense:
                program.fix_shapes(batch)
            return self._run_as_one_update(program, batch, 1)

        size = ladder.piece_size(batch.size, route.pieces)
        if route.accumulate:
            if program.caveats is None:
                program.caveats = audit(program, batch, size)
            self.narrator.caveats(program.caveats)
            return self._run_as_one_update(program, batch, route.pieces)

        self.narrator.caveats(["each piece makes an update of its own, as a smaller batch would"])
        if program.summed_outputs is None:
            program.summed_outputs = find_summed_outputs(program, batch, size)
        while (start := sum(samples for samples, _ in done)) < batch.size:
            part = batch.slice(start, min(start + size, batch.size))
            done.append((part.size, self._run_as_one_update(self.program_for(part), part, 1)))
        sizes, outputs = zip(*done, strict=True)
        running = program.piece.running_outputs
        return join_pieces(outputs, sizes, running, summed=program.summed_outputs)

    def _run_as_one_update(self, program: Executor, batch: Batch, pieces: int) -> Any:
        return program.run(batch, pieces)

    def _is_tight(self, route: Route) -> bool:
        # An update that fails cannot be undone, so one that only might fit counts too.
        budget = route.available * (1 - self._policy.headroom)
        return route.update_need > budget or route.need > route.available

    def _remedy_ahead(self, route: Route, data: Any, batch: Batch) -> bool:
        """Acts on estimates that no split satisfies. Returns whether the batch has changed."""
        if not self._is_tight(route):
            return False
        if route.is_worth_trying_stock and self._try_stock(route, batch):
            return False
        if route.update_need > route.available:
            del self._routes[next(key for key, known in self._routes.items() if known is route)]
            if self._scaling:
                self._scaling.rebuild_if_possible(
                    self.step.phase, ladder.HALF_THE_AREA, self.narrator.finished, for_weights=True
                )
            raise self.narrator.stop(None, route, batch)
        return route.need > route.available and self._try_downscale(route, data)

    def _remedy(self, route: Route, data: Any, batch: Batch) -> bool:
        """Takes the next remedy after a failure, if there is one. Those that are exact go first."""
        route.available = self.available()
        self._router.note_failure(batch, route.pieces, route.available)
        self.narrator.failed(route, batch)
        if route.pieces < route.most_pieces:
            self._forget_routes()
            return True
        return self._try_stock(route, batch) or self._try_downscale(route, data)

    def _try_stock(self, route: Route, batch: Batch) -> bool:
        """Turns recovery off for this route if only the guard's own copies do not fit."""
        program, size = route.program, ladder.piece_size(batch.size, route.pieces)
        if program.has_peers or self.step.phase != "train":
            return False
        try:
            is_tight = route.update_need > route.available * (1 - self._policy.headroom)
            if not (
                is_tight
                or ladder.stock_may_fit(batch.size, size, route.available, program.safety_bytes)
            ):
                return False
            program.rehearse_stock(batch)
        except Exception as error:
            if not is_recoverable(error):
                raise
            self._monitor.report.failed_allocations += 1
            release_tensors(error)
            return False
        route.stock, route.pieces, route.runs, route.need = True, 1, 0, 0
        return True

    def _try_downscale(self, route: Route, data: Any) -> bool:
        if not self._scaling or route.program.has_peers:
            return False
        budget = route.available * (1 - self._policy.headroom)
        fixed = 0 if self.step.eager else route.program.safety_bytes
        factor = ladder.shrink_factor(route.need, fixed, budget)
        programs: list[Executor] = []

        def trace(smaller: Any) -> None:
            _ = Executor.serving(self.step, Batch(smaller), programs).piece

        if not self._scaling.shrink(self.step.phase, data, factor, trace, self.narrator.finished):
            return False
        self._programs[:], self._routes = programs, {}
        self._router = Router(self._policy)
        self.narrator.downscaled()
        return True

    def _follow_up(self, key: Hashable, route: Route, batch: Batch) -> None:
        """Learns from a batch that went well, and lets pieces grow if there is room."""
        route.runs += 1
        self.narrator.finished += 1
        is_cut = route.pieces > 1
        if self.step.phase == "train":
            self._monitor.most_pieces = max(self._monitor.most_pieces, route.pieces)
        if not (is_cut or route.runs <= 2 or self._monitor.is_due()):
            return
        memory = self._monitor.read(self.step.device)
        if (is_cut or route.stock) and ladder.has_eased(route.available, memory.available):
            self._forget_routes()
            self._routes.pop(key, None)
        elif route.runs == 2 and route.need and memory.peak and memory.in_use is not None:
            self._router.learn(route, batch, memory.peak - memory.in_use)
            if is_cut:
                replanned = self._router.route(route.program, batch, memory.available)
                share = _SHARE_WORTH_COMPILING if self.step.jit_compile else 1
                if replanned.pieces < route.pieces * share:
                    self._routes[key] = replanned

    def _forget_routes(self) -> None:
        self._routes = {key: route for key, route in self._routes.items() if route.stock}
