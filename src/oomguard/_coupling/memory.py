"""The memory that a partitioned step needs for the whole batch, whatever its micro-batches."""

from collections.abc import Collection, Sequence

from oomguard._coupling.shapes import Shapes
from oomguard._ir.layout import Section
from oomguard._ir.program import Value
from oomguard._ops.rule import Storage
from oomguard._ops.rules import rule_of


class WholeBatchMemory:
    """Sizes the tensors that sections hold for the whole batch.

    It leaves out weights and their gradients, which no split changes, and what is `on_host`.
    """

    def __init__(
        self, shapes: Shapes, sections: Sequence[Section], on_host: Collection[Value]
    ) -> None:
        self._shapes, self._sections, self._on_host = shapes, sections, on_host
        self._outputs = set(shapes.program.outputs)

    def during_passes(self) -> int:
        passes = (index for index, section in enumerate(self._sections) if section.is_pass)
        return max(map(self._kept_after, passes), default=0)

    def during_stages(self) -> int:
        return max(
            self._kept_after(index - 1) + self._peak(section)
            for index, section in enumerate(self._sections)
            if not section.is_pass
        )

    def _kept_after(self, index: int) -> int:
        made = {need.tensor for section in self._sections[: index + 1] for need in section.results}
        used = {
            need.tensor for section in self._sections[index + 1 :] for need in section.arguments
        }
        return sum(map(self._bytes, made & (used | self._outputs)))

    def _peak(self, stage: Section) -> int:
        last_use = {tensor: node for node in stage.nodes for tensor in node.inputs}
        kept = {need.tensor for need in stage.results}
        live: dict[Value, int] = {}
        peak = size = 0
        for node in stage.nodes:
            done = [it for it in node.inputs if last_use[it] is node and it not in kept]
            freed = sum(live.pop(tensor, 0) for tensor in done)
            made = {it: self._bytes(it) for it in node.outputs if it in last_use or it in kept}
            reuses = rule_of(node).storage is Storage.IN_PLACE or rule_of(node).is_view
            live |= made
            size += sum(made.values()) - freed
            peak = max(peak, size if reuses else size + freed)
        return peak

    def _bytes(self, tensor: Value) -> int:
        is_elsewhere = self._shapes.of(tensor) in self._shapes.of_weights or tensor in self._on_host
        return 0 if is_elsewhere else self._shapes.bytes(tensor)
