"""The schedules of one traced step, and the functions that run them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from oomguard._execution.recompute.staged import StagedFunction
from oomguard._footprint.peak import StepMemory
from oomguard._footprint.step_graph import StepGraph
from oomguard._ir.effects import has_seeded_kernel
from oomguard._planning.recompute.schedule import Schedule
from oomguard._planning.recompute.scheduler import Scheduler
from oomguard._types import ConcreteFunction, Shape

# Batches of varying length need a few schedules. Each holds a copy of the step's graph.
_MOST_TRACED = 8


class Recomputation:
    """Finds schedules for `function`, and traces those that are run."""

    def __init__(self, function: ConcreteFunction, memory: StepMemory) -> None:
        self._function, self._memory = function, memory
        self._sized_for: dict[Schedule, Sequence[Shape]] = {}
        self.staged = lru_cache(_MOST_TRACED)(self._trace)

    @cached_property
    def graph(self) -> StepGraph:
        return StepGraph(self._memory.program)

    @cached_property
    def has_seeded_kernel(self) -> bool:
        program = self._memory.program
        return not program.compiled and has_seeded_kernel(program)  # XLA ignores these seeds.

    def scheduler(self, shapes: Sequence[Shape]) -> Scheduler:
        """Returns the scheduler for arguments of these shapes."""
        graph, memory = self.graph, self._memory
        return Scheduler(lambda: graph.dataflow(memory.sized(shapes)), self.ready(shapes))

    def exporting(
        self, shapes: Sequence[Shape], outputs: Collection[int], *, may_repeat: bool
    ) -> Scheduler:
        """As `scheduler`, for schedules that return the `outputs` at these places on the host."""
        graph, memory = self.graph, self._memory
        return Scheduler(
            lambda: replace(graph.dataflow(memory.sized(shapes), outputs), may_repeat=may_repeat),
            self.ready(shapes, exporting=True),
        )

    def ready(self, shapes: Sequence[Shape], *, exporting: bool = False) -> list[Schedule]:
        """Returns the schedules that have run on arguments no smaller, the latest first."""
        earlier = [it for it in reversed(self._sized_for.items()) if it[0].exports == exporting]
        return [schedule for schedule, larger in earlier if all(map(_covers, larger, shapes))]

    def function_for(self, schedule: Schedule, shapes: Sequence[Shape]) -> StagedFunction:
        """`shapes` are those of the arguments that it is about to get."""
        self._sized_for.setdefault(schedule, shapes)
        if len(self._sized_for) > _MOST_TRACED:
            del self._sized_for[next(iter(self._sized_for))]
        return self.staged(schedule)

    def _trace(self, schedule: Schedule) -> StagedFunction:
        return StagedFunction(self._function, self._memory.program, schedule)


def _covers(larger: Shape, shape: Shape) -> bool:
    return all(large >= size for large, size in zip(larger, shape, strict=True))
