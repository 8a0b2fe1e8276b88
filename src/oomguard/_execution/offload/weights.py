"""Keeping a step's weights on the host, from where it streams them."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

import tensorflow as tf

from oomguard._execution.offload.slots import bring_to_device, home_of, is_on_host, send_to_host
from oomguard._execution.rollback import size_of
from oomguard._execution.trace import TracedStep
from oomguard._passes.stream import can_stream
from oomguard._sizes import KIB

SMALLEST_STREAMED = 64 * KIB


class Weights:
    """The large variables of a traced step. An eager step has none, nor has one replica's."""

    def __init__(self, trace: TracedStep | None, device: str) -> None:
        self.trace, self._device = trace, device
        function = trace.function if trace else None
        handles = function.captured_inputs if function else ()
        first = len(function.inputs) - len(handles) if function else 0
        self._captured = {id(handle): place for place, handle in enumerate(handles, first)}
        # A trace also lists the variables that it only watched.
        used = (
            it for it in (function.variables if function else ()) if id(it.handle) in self._captured
        )
        # Those that the user has put on another device are left to TensorFlow.
        own = (it for it in used if same_device(home_of(it) or it.device, device))
        large = (it for it in own if size_of([it]) >= SMALLEST_STREAMED)
        self._large = sorted(large, key=lambda it: -size_of([it]))

    @cached_property
    def _places(self) -> dict[int, int]:
        """For each that can be streamed, by its id, its place among the step's inputs."""
        inputs = self.trace.program.inputs if self.trace and self._large else ()
        found = {id(it): self._captured[id(it.handle)] for it in self._large}
        return {key: place for key, place in found.items() if can_stream(inputs[place])}

    @property
    def have_moved(self) -> bool:
        """Whether any has changed its device, which outdates every trace of the step."""
        return any(id(variable.handle) not in self._captured for variable in self._large)

    def on_host(self) -> list[tf.Variable]:
        return list(filter(home_of, self._large))

    def streamed_bytes(self) -> int:
        return size_of([it for it in self.on_host() if id(it) in self._places])

    def in_order(self) -> list[tf.Variable]:
        """Returns those that can be streamed: the ones on the host, and then the others."""
        found = (it for it in self._large if id(it) in self._places)
        return sorted(found, key=lambda variable: not home_of(variable))

    def first(self, size: int) -> list[tf.Variable]:
        """Returns the first so many bytes of those."""
        found = self.in_order() if size else []
        return found[: bisect_right(list(accumulate(size_of([it]) for it in found)), size)]

    def places(self, size: int) -> frozenset[int]:
        return frozenset(self._places[id(variable)] for variable in self.first(size))

    def place(self, size: int) -> None:
        """Puts the first so many bytes on the host, and the others on the device."""
        wanted = self.first(size)
        for variable in wanted:
            if not is_on_host(variable, self._device):
                send_to_host(variable)
        for variable in self.on_host():
            if not any(variable is it for it in wanted):
                bring_to_device(variable, self._device)


def same_device(first: str, second: str) -> bool:
    specs = map(tf.DeviceSpec.from_string, (first, second))
    return len({(it.device_type, it.device_index or 0) for it in specs}) == 1
