"""Rewriting a program so that its large tensors exist only a chunk at a time."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple, cast

import tensorflow as tf

from oomguard._compat.tensorflow.host import HOST
from oomguard._coupling.loops import extents, looping
from oomguard._coupling.outline import Outline
from oomguard._coupling.regions import Region, find_regions
from oomguard._coupling.shapes import Shapes
from oomguard._coupling.spilling import spilling_regions
from oomguard._execution.recompute.recomputation import MOST_SCHEDULES, Recomputation
from oomguard._execution.recurrences import SizedRecurrence, sized_recurrences
from oomguard._execution.step import Step
from oomguard._footprint.peak import StepMemory
from oomguard._graph.names import layer_namer
from oomguard._ir.effects import has_seeded_kernel
from oomguard._ir.program import Node, Program, Value
from oomguard._memory.timeline import Timeline, host_peak
from oomguard._ops.factors import Call, UnknownError
from oomguard._ops.facts import Fact, Input, of_value
from oomguard._passes.enclose import enclose_lists
from oomguard._passes.recurrences import find_recurrences
from oomguard._passes.split_regions import Looping, split_regions
from oomguard._passes.stream import INCREMENTS, is_update_mark, sent_to_host, stream
from oomguard._planning.plan import ChunkedPart, Chunking, Limits
from oomguard._planning.sizes import chunk_count, chunk_edges
from oomguard._runtime.decompose import (
    can_decompose,
    decompose,
    is_compiled_convolution,
    transposes_within,
)
from oomguard._runtime.draws import draws_other_numbers, streams_in
from oomguard._runtime.segments import segment
from oomguard._types import Array

# A loop may pass its limit by this factor, since little else is on the device if tensors spill.
_TOLERATED = 1.6


@dataclass(eq=False)
class Looped:
    """A program with loops, for inputs of one shape.

    Attributes:
        original: The program that it was made from.
        recomputation: That of the new one, which serves other shapes too.
        edges: Where each region's chunks start, and its last one ends.
        sizes: The values that follow from shapes alone.
        sliced_bytes: Those of the inputs that only loops read, of which only slices leave the host.
    """

    original: Program
    recomputation: Recomputation
    edges: list[Array]
    sizes: list[Array]
    sliced_bytes: int
    draws_other_numbers: bool

    def inputs(self, original: Sequence[Input]) -> list[Input]:
        return [Fact(()), *map(of_value, self.edges + self.sizes), *original]

    def arguments(self, seed: int) -> list[Any]:
        """Returns the arguments that come ahead of the original's."""
        return [seed, *self._tensors]

    @cached_property
    def _tensors(self) -> list[tf.Tensor]:
        with tf.device(HOST):
            return list(map(tf.constant, self.edges + self.sizes))


def looped_by(chunking: Chunking | None) -> Looped | None:
    return cast(Looped | None, chunking and chunking.rewritten)


class LoopedPrograms:
    """The versions of `original`, which belongs to `step`. Shapes that chunk alike share one.

    Args:
        streamed: The places among its inputs of the variables that lie on the host.
    """

    def __init__(self, original: Program, streamed: Collection[int], step: Step) -> None:
        self.original, self.step, program = original, step, original
        self.streams = bool(streamed) or any(map(is_update_mark, original.nodes))
        if self.streams:
            uses = (node for place in streamed for node in original.inputs[place].consumers)
            program = decompose(program, {node for node in uses if node.op in INCREMENTS})
            program = stream(program, streamed, beside_a_gpu="GPU" in step.device)
        always = set(filter(is_compiled_convolution, program.nodes))
        if not program.compiled:  # XLA fuses a product best as it was written.
            always.update(filter(transposes_within, program.nodes))
        self.prepared = decompose(program, always)
        self.recurrences = find_recurrences(self.prepared)
        self.segmented = lru_cache(MOST_SCHEDULES)(lambda it: segment(self.prepared, dict(it)))
        self.decomposed = lru_cache(MOST_SCHEDULES)(decompose)
        self._rewritten: list[tuple[Looping, Recomputation]] = []

    def looped(
        self, outline: Outline, regions: Sequence[Region], whole: Set[Value]
    ) -> Looped | None:
        """Returns the program with each region in one chunk, unless its loops repeat too much."""
        program, found, step = outline.program, looping(outline, regions), self.step
        if found is None:
            return None
        draws = streams_in(found.passes, step.device, step.jit_compile)
        return Looped(
            self.original,
            self._shared(program, replace(found, draws=draws)),
            [chunk_edges(region.length, 1) for region in regions],
            extents(outline, found),
            outline.bytes_of(
                {it for region in regions for it in region.sliced if not it.producer} - whole
            ),
            draws_other_numbers(draws) or (bool(draws) and has_seeded_kernel(program)),
        )

    def _shared(self, program: Program, found: Looping) -> Recomputation:
        for earlier, recomputation in self._rewritten:
            if earlier == found:
                return recomputation
        made = split_regions(program, found)
        made = enclose_lists(made) if made.compiled else made
        recomputation = Recomputation(StepMemory(made, len(made.inputs)))
        self._rewritten = [*self._rewritten[1 - 2 * MOST_SCHEDULES :], (found, recomputation)]
        return recomputation

    @cached_property
    def layer_of(self) -> Callable[[str], str]:
        return layer_namer((node.name for node in self.original.nodes), self.step.layer_names())


class _Need(NamedTuple):
    """The bytes that a region's loops would work in, in one chunk, and its largest tensor's."""

    loop: int
    tensor: int


class _InOneChunk(NamedTuple):
    looped: Looped
    regions: list[Region]
    needs: list[_Need]
    host_bytes: int
    leaves_whole: bool


class Chunkings:
    """The ways to chunk a program, for one shape of its inputs.

    Args:
        exported: The places among its results of the gradients that go to the host.
    """

    def __init__(
        self, programs: LoopedPrograms, inputs: Sequence[Input], exported: Collection[int] = ()
    ) -> None:
        self._programs, self._inputs, self._exported = programs, inputs, exported
        self._outline = cache(self._outline_afresh)
        self._regions = cache(self._regions_afresh)
        self._in_one_chunk = cache(self._in_one_chunk_afresh)

    def within(self, limits: Limits) -> Chunking | None:
        """Returns the chunking that comes closest to `limits`, or None if there is none."""
        base, segmented = self._in_segments(limits)
        sizes = self._outline(base, frozenset()).tensors.values()
        # Limits that leave the same tensors whole share their regions.
        most = max((size for size in sizes if size <= limits.whole), default=0)
        found = self._in_one_chunk(base, limits.whole if limits.spills else most, limits.spills)
        if found is None:
            return None
        least = [max(it.loop / limits.loop, it.tensor / limits.chunk) for it in found.needs]
        looped = _with_chunks(found, least)
        if limits.spills:  # A halo, or a kernel's workspace, does not shrink with the chunk.
            excess = (need / limits.loop for need in self._loop_needs(looped)[0])
            least = [
                it * over if over > _TOLERATED else it
                for it, over in zip(least, excess, strict=True)
            ]
            looped = _with_chunks(found, least)
        parts = (
            ChunkedPart(self._programs.layer_of(it.first.name), it.axis, it.length, len(edges) - 1)
            for it, edges in zip(found.regions, looped.edges, strict=True)
        )
        outcome = found.host_bytes, found.leaves_whole
        return Chunking((*parts, *segmented), looped.recomputation, looped, *outcome)

    def _in_segments(self, limits: Limits) -> tuple[Program, list[ChunkedPart]]:
        """Returns the program with segments for each recurrence that keeps too much, and those."""
        programs, lengths, parts = self._programs, [], []
        for it in self._recurrences:
            if it.kept_bytes > limits.whole and it.steps > 1:
                lengths.append((it.recurrence, length := it.segment_length(limits.chunk)))
                layer = programs.layer_of(it.recurrence.forward.name)
                parts.append(ChunkedPart(layer, None, it.steps, math.ceil(it.steps / length)))
        return programs.segmented(tuple(lengths)) if lengths else programs.prepared, parts

    def _loop_needs(self, looped: Looped) -> tuple[list[int], int]:
        """Returns the bytes that each region's loops work in, and what all keep on the host."""
        memory = looped.recomputation.memory
        sized = memory.sized(looped.inputs(self._inputs))
        scratch = Timeline(sized, memory.device).scratch_by_node()
        loops = (edges.consumers for edges in memory.program.inputs[1 : 1 + len(looped.edges)])
        return [max((sum(scratch[it]) for it in own), default=0) for own in loops], host_peak(sized)

    @cached_property
    def _recurrences(self) -> list[SizedRecurrence]:
        programs = self._programs
        return list(sized_recurrences(programs.prepared, programs.recurrences, self._inputs))

    def _in_one_chunk_afresh(self, base: Program, most: int, spills: bool) -> _InOneChunk | None:
        """Returns loops for the tensors over `most` bytes, and what each region's would need."""
        outline, regions, whole = self._regions(base, most, spills)
        is_needed = regions or self._programs.streams or base is not self._programs.prepared
        if not (is_needed and (looped := self._programs.looped(outline, regions, whole))):
            return None
        in_loops, host_bytes = self._loop_needs(looped)
        tensors = (max(outline.tensors[it] for it in region.in_parts) for region in regions)
        needs = list(map(_Need, in_loops, tensors))
        joins = not spills and any(outline.decisive & it.chunked for it in regions)
        return _InOneChunk(looped, regions, needs, host_bytes, bool(whole) or joins)

    def _regions_afresh(
        self, base: Program, most: int, spills: bool
    ) -> tuple[Outline, list[Region], set[Value]]:
        """Returns the regions of the tensors over `most` bytes, decomposing nodes if that helps.

        It first tries those beside a tensor that is left whole. A softmax further off may also
        keep a region from the axis that would cut that tensor.
        """

        def search(decomposed: frozenset[Node]) -> tuple[Outline, list[Region], set[Value]]:
            outline = self._outline(base, decomposed)
            outline = outline.spilling() if spills else outline
            return outline, *(spilling_regions if spills else find_regions)(outline, most)

        first, regions, whole = best = search(frozenset())
        left = first.bytes_of(whole)
        beside = {node for node in first.nodes if not whole.isdisjoint(node.inputs + node.outputs)}
        hindered = {node for region in regions if region.left_whole for node in region.splits}
        obstacles = (frozenset(_decomposable(it, first)) for it in (beside, beside | hindered))
        for nodes in filter(None, dict.fromkeys(obstacles)):
            if left:
                simpler, _, its_whole = found = search(nodes)
                if simpler.bytes_of(its_whole) < left:
                    best, left = found, simpler.bytes_of(its_whole)
        return best

    def _outline_afresh(self, base: Program, decomposed: frozenset[Node]) -> Outline:
        programs = self._programs
        program = programs.decomposed(base, decomposed) if decomposed else base
        # A loop between other nodes cannot check a guess, so none is made.
        shapes = Shapes.infer(program, self._inputs, 1, distrusted=set(program.nodes))
        places = range(len(program.outputs)) if programs.step.phase == "predict" else self._exported
        on_host = {program.outputs[place] for place in places} | sent_to_host(program)
        return Outline(shapes, on_host, cuts_weights=bool(self._exported) or programs.streams)


def _with_chunks(found: _InOneChunk, least: Sequence[float]) -> Looped:
    """Returns the program with at least so many chunks for each region."""
    edges = [
        chunk_edges(it.length, chunk_count(it.length, math.ceil(count), it.most_chunks))
        for it, count in zip(found.regions, least, strict=True)
    ]
    return replace(found.looped, edges=edges)


def _decomposable(nodes: Iterable[Node], outline: Outline) -> Iterator[Node]:
    for node in nodes:
        with suppress(UnknownError):
            if can_decompose(Call(node, outline.shapes)):
                yield node
