"""When each buffer of a sized program is allocated and freed."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import tensorflow as tf

from oomguard._footprint import kernels
from oomguard._footprint.program import Node, Tensor
from oomguard._footprint.shapes import Sized

_CONTAINERS = (tf.variant, tf.resource)


@dataclass(eq=False, slots=True)
class Buffer:
    """Live from node `born` to node `freed`, inclusive. `tensor` is the first that it holds."""

    size: int
    born: int
    freed: int
    tensor: Tensor
    reusable: bool = True


def usage(buffers: Iterable[Buffer], moments: int) -> list[int]:
    """Returns the bytes live at each moment."""
    changes = [0] * (moments + 1)
    for buffer in buffers:
        changes[buffer.born] += buffer.size
        changes[buffer.freed + 1] -= buffer.size
    return list(accumulate(changes[:-1]))


class Timeline:
    """The buffers of one run. The first `fed` inputs count; the rest belong to someone else."""

    def __init__(self, sized: Sized, fed: int = 0) -> None:
        self.sized = sized
        self.buffers: list[Buffer] = []
        self._end = len(sized.program.nodes)
        self._results = set(sized.program.outputs)
        self._held: dict[Tensor, tuple[Buffer, ...]] = {}
        for index, tensor in enumerate(sized.program.inputs):
            size = self._bytes(tensor) if index < fed else 0
            self._hold(tensor, [self._allocate(size, 0, tensor, lasting=True)])
        for node in sized.program.nodes:
            if node.bodies:
                self._run_bodies(node)
            else:
                self._run(node)
        self.moments = self._end + 1
        self.peak = max(usage(self.buffers, self.moments))

    def _bytes(self, tensor: Tensor) -> int:
        if tensor.dtype in _CONTAINERS:
            return 0
        return self.sized.facts[tensor].elements * tensor.dtype.size

    def _allocate(self, size: int, born: int, tensor: Tensor, lasting: bool = False) -> Buffer:
        self.buffers.append(Buffer(size, born, self._end if lasting else born, tensor, not lasting))
        return self.buffers[-1]

    def _hold(self, tensor: Tensor, buffers: Iterable[Buffer]) -> None:
        self._held[tensor] = held = tuple(dict.fromkeys(buffers))
        if tensor in self._results:
            last_use = self._end
        else:
            last_use = tensor.consumers[-1].position if tensor.consumers else 0
        for buffer in held:
            buffer.freed = max(buffer.freed, last_use)

    def _run(self, node: Node) -> None:
        for index, tensor in enumerate(node.outputs):
            self._hold(tensor, self._storage(node, index, tensor))

    def _storage(self, node: Node, index: int, tensor: Tensor) -> Iterable[Buffer]:
        op, size = node.op, self._bytes(tensor)
        if op in kernels.VARIABLE_READS or tensor.dtype.base_dtype != tensor.dtype:
            return ()
        if op == "Const":
            return [self._allocate(size, 0, tensor, lasting=True)]
        if op == "TensorListFromTensor":
            return [self._allocate(self._bytes(node.inputs[0]), node.position, tensor)]
        if tensor.dtype == tf.variant or op in _TAKEN_FROM_CONTAINER:
            return [buffer for source in node.inputs for buffer in self._held[source]]
        if op in kernels.VIEWS:
            return self._held[node.inputs[0]]
        if op in kernels.VIEWS_IF_SAME_SIZE and size == self._bytes(node.inputs[0]):
            return self._held[node.inputs[0]]
        if op in (kernels.CROSS_ENTROPIES if index else kernels.IN_PLACE):
            sources = [buffer for source in node.inputs for buffer in self._held[source]]
            for source in node.inputs:
                for buffer in self._held[source] if source.dtype == tensor.dtype else ():
                    spare = buffer.reusable and buffer.freed == node.position
                    if spare and buffer.size == size and sources.count(buffer) == 1:
                        return [buffer]
        return [self._allocate(size, node.position, tensor)]

    def _run_bodies(self, node: Node) -> None:
        """A loop or a conditional is one moment: what it keeps, and its own peak on top."""
        candidates, turns = self.sized.inner[node]
        inner = max(map(Timeline, candidates), key=lambda timeline: timeline.peak)
        body = inner.sized.program
        arguments = node.inputs[len(node.inputs) - len(body.inputs) :]
        outside = {
            inner._held[parameter][0]: self._held[argument]
            for parameter, argument in zip(body.inputs, arguments, strict=True)
        }
        kept = [inner._held[result] for result in body.outputs]
        if node.op in kernels.LOOPS:
            # A list that takes a loop variable holds what the turn before computed for it.
            carried = {inner._held[p][0]: held for p, held in zip(body.inputs, kept, strict=True)}
            for index, result in enumerate(body.outputs):
                if result.dtype == tf.variant:
                    kept[index] += tuple(b for held in kept[index] for b in carried.get(held, ()))
        listed = {
            buffer
            for result, held in zip(body.outputs, kept, strict=True)
            if result.dtype == tf.variant
            for buffer in held
        }
        own = 0
        for tensor, held in zip(node.outputs, kept, strict=True):
            for buffer in held:
                if buffer not in outside:
                    size = buffer.size * (turns if buffer in listed and buffer.reusable else 1)
                    outside[buffer] = (self._allocate(size, node.position, tensor),)
                    own += buffer.size
            self._hold(tensor, [outer for buffer in held for outer in outside[buffer]])
        working = inner.peak - (own if turns == 1 else 0)
        if working > 0:
            largest = max(inner.buffers, key=lambda buffer: buffer.size)
            self._allocate(working, node.position, largest.tensor)


_TAKEN_FROM_CONTAINER = ("TensorListGetItem", "TensorListPopBack", "OptionalGetValue", "Merge")
