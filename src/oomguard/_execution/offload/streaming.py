"""An optimizer's update in stages, with slots and gradients passing through the device."""

from collections.abc import Sequence

import tensorflow as tf

from oomguard._compat.tensorflow.functions import without_constant_folding
from oomguard._execution.collector import collector_paused
from oomguard._execution.offload.rows import by_rows
from oomguard._execution.offload.slots import is_on_host
from oomguard._execution.rewriting import rewriting
from oomguard._execution.trace import TRACING
from oomguard._ir.program import Program, Space
from oomguard._passes.place import place
from oomguard._passes.update import stage_update
from oomguard._planning.plan import Offload, Rewrite
from oomguard._runtime.read import read_function
from oomguard._runtime.run import Runner
from oomguard._types import ConcreteFunction, Gradient


def slots_among_inputs(update: ConcreteFunction, slots: Sequence[tf.Variable]) -> list[bool]:
    handles = {id(slot.handle) for slot in slots}
    captured = [id(tensor) in handles for tensor in update.captured_inputs]
    return [False] * (len(update.inputs) - len(captured)) + captured


def stages_of(
    update: ConcreteFunction, slots: Sequence[tf.Variable], jit_compile: bool, row_bytes: int = 0
) -> Program:
    """Returns the update in stages and, given `Offload.row_bytes`, by rows."""
    program = read_function(update.graph, compiled=jit_compile)
    staged = stage_update(program, slots_among_inputs(update, slots))
    return by_rows(staged, row_bytes) if row_bytes else staged


class StreamedUpdate:
    """Does what the traced `update` does, wherever `slots` are, with these `weights` on the host.

    Attributes:
        runner: That of its latest call.
    """

    def __init__(
        self,
        update: ConcreteFunction,
        slots: Sequence[tf.Variable],
        device: str,
        jit_compile: bool,
        offload: Offload,
        weights: Sequence[tf.Variable] = (),
    ) -> None:
        with collector_paused(), rewriting(Rewrite.OFFLOAD):
            self._staged = stages_of(update, slots, jit_compile, offload.row_bytes)
        self._device, self._fetch_ahead = device, offload.fetch_ahead
        # A slot's handle changes when it moves, so it is looked up at each call.
        by_handle = {id(slot.handle): slot for slot in (*slots, *weights)}
        self._captured = [by_handle.get(id(tensor), tensor) for tensor in update.captured_inputs]
        self._spaces: list[Space] | None = None

    def __call__(self, gradients: Sequence[Gradient]) -> Sequence[tf.Tensor]:
        """Returns the function's flat results, if it has any; the large ones on the host."""
        flat = [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]
        given = [*flat, *self._captured]
        spaces = [Space.HOST if is_on_host(it, self._device) else Space.DEVICE for it in given]
        if spaces != self._spaces:
            with TRACING, collector_paused(), rewriting(Rewrite.OFFLOAD):
                placed = place(self._staged, spaces, fetch_ahead=self._fetch_ahead)
                self.runner, self._spaces = Runner(placed, self._device), spaces
        with tf.device(self._device), without_constant_folding():
            return self.runner([it if isinstance(it, tf.Tensor) else it.handle for it in given])
