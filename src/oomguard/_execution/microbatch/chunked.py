"""A step as loops over chunks of its batch, for every shape of batch that partitions alike."""

from functools import cached_property, lru_cache

from oomguard._coupling.partition import Partition
from oomguard._execution.collector import collector_paused
from oomguard._execution.recompute.recomputation import MOST_SCHEDULES, Recomputation
from oomguard._execution.trace import TRACING
from oomguard._footprint.peak import StepMemory
from oomguard._ir.layout import Chunks
from oomguard._ir.program import LOOP, Node, Program
from oomguard._ops.facts import Fact, of_value
from oomguard._ops.loops import LargestChunk
from oomguard._passes.accumulate import accumulate
from oomguard._passes.evict import evict
from oomguard._passes.split import Splitting, split
from oomguard._planning.recompute.schedule import Schedule
from oomguard._runtime.run import Runner


class Chunked:
    """`program`, split as `found`. One trace of it serves every size of chunk.

    Attributes:
        runner: Returns what runs it, with a schedule for its longest loop or with None.
    """

    def __init__(self, program: Program, found: Splitting) -> None:
        self.found, self.program = found, split(program, found)
        self.runner = lru_cache(MOST_SCHEDULES)(self._trace)

    @cached_property
    def memory(self) -> StepMemory:
        """That of one chunk in the longest loop, which has the gradients if the step has any."""
        body = self._longest.bodies[0]
        return StepMemory(body, len(body.inputs), cautious=True)

    @cached_property
    def recomputation(self) -> Recomputation:
        return Recomputation(self.memory)

    @property
    def sums(self) -> list[int]:
        """The places of that loop's results that add up over chunks."""
        return list(self._longest.attributes["chunks"].sums)

    def inputs(self, partition: Partition, size: int, samples: int) -> list[Fact]:
        """Returns what is known of that loop's operands, for a chunk of `size` with full masks."""
        chunks: Chunks = self._longest.attributes["chunks"]
        facts = [
            of_value(partition.sizes[value][0])
            if layout is None and value in partition.sizes
            else Fact(tuple(1 if it is None else it for it in partition.shapes[value]))
            for value, layout in self.found.sections[partition.longest_pass].arguments
        ]
        masks = {mask: Fact(partition.shapes[mask]).elements for mask in chunks.masks}
        return LargestChunk(chunks, size, samples, masks).operands(facts)

    @cached_property
    def _longest(self) -> Node:
        passes = [section for section in self.found.sections if section.is_pass and section.results]
        loops = (node for node in self.program.nodes if node.op == LOOP)
        return max(zip(passes, loops, strict=True), key=lambda pair: len(pair[0].nodes))[1]

    def _trace(self, schedule: Schedule | None, device: str) -> Runner:
        with TRACING, collector_paused():
            bodies = {self._longest: evict(schedule)} if schedule else {}
            return Runner(accumulate(self.program, bodies), device)
