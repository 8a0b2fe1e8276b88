"""Cutting regions into loops, and finding each loop's place among the nodes that stay whole.

A region needs another loop whenever one of its results must be complete before it can go on. So
attention has two, since the layers above lie between its forward and its backward pass. The logits
have one, since their gradient does not wait for the loss.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oomguard._coupling.flow import layout_of
from oomguard._coupling.regions import Outline, Region
from oomguard._ir.effects import is_repeatable, must_run, order_of_effects
from oomguard._ir.layout import Need, Rows, Section, Split
from oomguard._ir.program import Node, Value
from oomguard._ir.walk import each_after_its_needs, reach
from oomguard._passes.split_regions import Loop


class _Place(NamedTuple):
    """One loop: its region's number, and how many joins come before it."""

    region: int
    level: int


def in_loops(outline: Outline, regions: Sequence[Region]) -> list[Node | Loop]:
    """Returns the step's nodes in an order that works, with loops in place of the regions."""
    return _Cutter(outline, regions).order()


class _Cutter:
    def __init__(self, outline: Outline, regions: Sequence[Region]) -> None:
        self._outline, self._regions = outline, regions
        self._ordered = order_of_effects(list(outline.nodes))
        self._splits: dict[Node, Split] = {}
        self._places: dict[Node, _Place] = {}
        self._find_places()
        # A small node outside the regions is in a loop only if it lies between two that are.
        inner = [node for region in regions for node in region.splits]
        self._homes = {it: self._places[it] for it in reach(inner, self._sources_in_same_loop)}

    def _find_places(self) -> None:
        """Gives a place to each node that could run in a loop: the earliest that it can have."""
        numbers = {node: at for at, region in enumerate(self._regions) for node in region.splits}
        levels: dict[Node, int] = {}
        for node in self._outline.nodes:
            found = None if node in numbers else next(self._continuations(node), None)
            if found:
                numbers[node], self._splits[node] = found
            elif node in numbers:
                self._splits[node] = self._regions[numbers[node]].splits[node]
            level = max((levels[earlier] for earlier in self._ordered.get(node, ())), default=0)
            continued = -1  # The latest level from which it reads chunks.
            for need in self._needs(node):
                for source in self._outline.makers([need.tensor]):
                    if numbers.get(source) == numbers.get(node) and self._is_made(need):
                        continued = max(continued, levels[source])
                    else:
                        level = max(level, levels[source] + (source in numbers))
            levels[node] = max(level, continued)
            if found and continued < level:  # That loop has ended before it can run.
                del numbers[node], self._splits[node]
            elif node in numbers:
                self._places[node] = _Place(numbers[node], levels[node])

    def _continuations(self, node: Node) -> Iterator[tuple[int, Split]]:
        """Yields each region whose chunks `node` could go on with, and its split there."""
        # A loop that ran on into other layers would return all that their gradients need.
        for tensor in () if any(map(self._outline.is_weight, node.inputs)) else node.inputs:
            rows = layout_of(tensor, self._splits)
            if isinstance(rows, Rows) and tensor.producer and tensor not in self._outline.sizes:
                number = self._places[tensor.producer].region
                if split := self._regions[number].split_with(node, tensor, rows):
                    yield number, split

    def _needs(self, node: Node) -> list[Need]:
        split = self._splits.get(node)
        return list(map(Need, node.inputs, split.operands if split else [None] * len(node.inputs)))

    def _is_made(self, need: Need) -> bool:
        return need.tensor.producer in self._splits and need.layout == layout_of(
            need.tensor, self._splits
        )

    def _sources_in_same_loop(self, node: Node) -> list[Node]:
        sources = self._outline.makers(node.inputs)
        return [it for it in sources if self._places.get(it) == self._places[node]]

    def order(self) -> list[Node | Loop]:
        outline, homes = self._outline, self._homes
        results: dict[_Place, dict[Value, None]] = defaultdict(dict)
        checks: dict[_Place, list[Node]] = defaultdict(list)

        def want(tensors: Sequence[Value]) -> None:
            for tensor in tensors:
                for source in filter(homes.__contains__, outline.makers([tensor])):
                    results[homes[source]][tensor] = None

        want(outline.program.outputs)
        for node in outline.nodes:
            if node not in homes:
                want(node.inputs)
            elif must_run(node) and is_repeatable(node):
                checks[homes[node]].append(node)
        # The last loop first, so that each knows what later ones need of it.
        loops: dict[_Place, Loop] = {}
        for place in sorted(set(homes.values()), key=lambda it: (-it.level, it.region)):
            if results[place] or checks[place]:
                loops[place] = self._loop(place, list(results[place]), checks[place])
                want([need.tensor for need in loops[place].section.arguments])

        def needs(part: Node | _Place) -> list[Node | _Place]:
            if isinstance(part, Node):
                sources = [*self._ordered.get(part, ()), *outline.makers(part.inputs)]
            else:
                sources = outline.makers(need.tensor for need in loops[part].section.arguments)
            return [homes.get(it, it) for it in sources]

        # A loop takes the place of its last node, unless it is needed sooner.
        last_first = dict.fromkeys(homes.get(node, node) for node in reversed(outline.nodes))
        ends = (it for it in reversed(last_first) if isinstance(it, Node) or it in loops)
        return [
            it if isinstance(it, Node) else loops[it] for it in each_after_its_needs(ends, needs)
        ]

    def _loop(self, place: _Place, results: list[Value], checks: list[Node]) -> Loop:
        region, arguments = self._regions[place.region], dict[Need, None]()

        def sources(node: Node) -> list[Node]:
            """Returns the nodes that run ahead of `node` in the loop, and notes its other needs."""
            found = []
            for need in self._needs(node):
                source = next(iter(self._outline.makers([need.tensor])), None)
                is_own = source in self._homes and self._homes[source] == place
                is_repeated = need.tensor in region.chunked or (_is_literal(need) and source)
                if source and (is_own or is_repeated):
                    found.append(source)
                else:
                    arguments[need] = None
            return found

        ends = sorted([*checks, *self._outline.makers(results)], key=lambda it: it.traced_position)
        nodes = {node: self._splits.get(node) for node in each_after_its_needs(ends, sources)}
        made = [Need(tensor, layout_of(tensor, self._splits)) for tensor in results]
        return Loop(place.region, Section(True, nodes, list(arguments), made, {}))


def _is_literal(need: Need) -> bool:
    """Whether it is a small constant, of which each loop has its own copy."""
    node = need.tensor.producer
    is_small = node and node.op == "Const" and node.attributes["value"] is not None
    return bool(is_small) and need.layout is None
