"""Keeping a step's weights on the host, from where it streams them."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

import tensorflow as tf

from oomguard._execution.offload.slots import bring_to_device, home_of, is_on_host, send_to_host
from oomguard._execution.rollback import size_of
from oomguard._execution.traces import Traces
from oomguard._passes.stream import can_stream
from oomguard._sizes import KIB

SMALLEST_STREAMED = 64 * KIB


class Weights:
    """The large variables of the step that `traces` has traced."""

    def __init__(self, traces: Traces) -> None:
        self._traces, self._device = traces, traces.step.device

    @cached_property
    def _large(self) -> list[tf.Variable]:
        """Largest first. Those that the user has put on another device are left to TensorFlow."""
        step = self._traces.step
        used = () if step.eager or step.local_replicas else self._traces.deferred.function.variables
        own = (it for it in used if same_device(home_of(it) or it.device, self._device))
        large = (it for it in own if size_of([it]) >= SMALLEST_STREAMED)
        return sorted(large, key=lambda it: -size_of([it]))

    @cached_property
    def _places(self) -> dict[int, int]:
        """For each that can be streamed, by its id, its place among the step's inputs."""
        trace = self._traces.deferred
        captured, inputs = trace.function.captured_inputs, trace.program.inputs
        places = {id(it): at for at, it in enumerate(captured, len(inputs) - len(captured))}
        found = {id(it): places[id(it.handle)] for it in self._large}
        return {key: place for key, place in found.items() if can_stream(inputs[place])}

    @property
    def have_moved(self) -> bool:
        """Whether any has changed its device, which outdates every trace of the step."""
        captured = (
            set(map(id, self._traces.deferred.function.captured_inputs)) if self._large else ()
        )
        return any(id(variable.handle) not in captured for variable in self._large)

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
