"""Keeping a step's weights on the host, from where it streams them."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

import tensorflow as tf

from oomguard._compat.tensorflow.calls import is_stand_in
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
        self._captured = _places_of_captures(trace) if trace else {}
        # A trace also lists the variables that it only watched.
        watched = trace.function.variables if trace else ()
        used = (it for it in watched if id(it.handle) in self._captured and not is_stand_in(it))
        # Those that the user has put on another device are left to TensorFlow.
        own = (it for it in used if same_device(home_of(it) or it.device, device))
        large = (it for it in own if size_of([it]) >= SMALLEST_STREAMED)
        # TensorFlow lists them by address, which would give each process a plan of its own.
        self._large = sorted(large, key=lambda it: (-size_of([it]), self._captured[id(it.handle)]))

    @cached_property
    def _streamable(self) -> list[tf.Variable]:
        inputs = self.trace.program.inputs if self.trace and self._large else ()
        return [it for it in self._large if can_stream(inputs[self._captured[id(it.handle)]])]

    @property
    def have_moved(self) -> bool:
        """Whether any has changed its device, which outdates every trace of the step."""
        return any(id(variable.handle) not in self._captured for variable in self._large)

    def on_host(self) -> list[tf.Variable]:
        return list(filter(home_of, self._large))

    def streamed_bytes(self) -> int:
        return size_of(list(filter(home_of, self._streamable))) if self.on_host() else 0

    def in_order(self) -> list[tf.Variable]:
        """Returns those that can be streamed: the ones on the host, and then the others."""
        return sorted(self._streamable, key=lambda variable: not home_of(variable))

    def first(self, size: int) -> list[tf.Variable]:
        """Returns the first so many bytes of those."""
        found = self.in_order() if size else []
        return found[: bisect_right(list(accumulate(size_of([it]) for it in found)), size)]

    def places(self, size: int, trace: TracedStep) -> frozenset[int]:
        """Returns the places of the first so many bytes among the inputs of a trace of the step."""
        captured = _places_of_captures(trace)
        return frozenset(captured[id(variable.handle)] for variable in self.first(size))

    def place(self, size: int) -> None:
        """Puts the first so many bytes on the host, and the others on the device."""
        wanted = {id(variable): variable for variable in self.first(size)}
        for variable in wanted.values():
            if not is_on_host(variable, self._device):
                send_to_host(variable)
        for variable in self.on_host():
            if id(variable) not in wanted:
                bring_to_device(variable, self._device)


def _places_of_captures(trace: TracedStep) -> dict[int, int]:
    """Returns the place of each captured tensor among the trace's inputs, by its id."""
    captured = trace.function.captured_inputs
    first = len(trace.function.inputs) - len(captured)
    return {id(tensor): place for place, tensor in enumerate(captured, first)}


def same_device(first: str, second: str) -> bool:
    specs = map(tf.DeviceSpec.from_string, (first, second))
    return len({(it.device_type, it.device_index or 0) for it in specs}) == 1
