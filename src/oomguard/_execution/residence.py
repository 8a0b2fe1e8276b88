"""Putting a step's variables where its plan wants them, and noticing when others move them."""

import math
from collections.abc import Sequence

import tensorflow as tf

from oomguard._devices.memory import grows_within_a_limit
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._execution.costs import Host
from oomguard._execution.executor import Executor
from oomguard._execution.history import History
from oomguard._execution.offload.slots import Moves
from oomguard._execution.reserving import largest_tried, reserve
from oomguard._execution.step import Step
from oomguard._planning.offload import slots_start_on_host
from oomguard._planning.plan import Offload, Plan
from oomguard._planning.planner import block_to_reserve
from oomguard._planning.situation import Situation
from oomguard._policy import Policy


class NoRoomToReturnError(Exception):
    """Some weights could not come back from the host. The next plan leaves them there."""


class Residence:
    """Keeps `history` up to date on which of a step's variables lie on the host."""

    def __init__(self, step: Step, policy: Policy, history: History) -> None:
        self._step, self._policy, self._history = step, policy, history
        self._moves_seen = Moves.count

    def starts_on_host(self, executor: Executor, budget: int) -> bool:
        """Returns where to build slots that must exist before there is a plan for them."""
        slots = executor.updater.unbuilt_bytes()
        return slots_start_on_host(slots, budget, Host().budget(self._step, self._policy))

    def was_changed_by_others(self, executors: Sequence[Executor]) -> bool:
        """Whether another step has moved this one's variables, which then stay where they are."""
        if self._moves_seen == Moves.count:
            return False
        self._moves_seen, updaters = Moves.count, [executor.updater for executor in executors]
        moved = [
            it
            for it in updaters
            if it.forget_moved_slots() or it.is_outdated or it.weights.on_host()
        ]
        if moved:
            self._history.offloaded = moved[-1].bytes_on_host()
        return bool(moved)

    def place(self, executor: Executor, offload: Offload) -> bool:
        """Moves the slots and the weights. Returns whether that outdates the step's other plans."""
        history, streamed = self._history, executor.updater.weights.streamed_bytes()
        are_returning = streamed > offload.weight_bytes and not history.has_placed_weights
        history.has_placed_weights = True
        try:
            executor.updater.place(offload)
        except tf.errors.OpError as error:
            if are_returning and is_out_of_memory(error):
                raise NoRoomToReturnError from None
            raise
        self._moves_seen = Moves.count
        if have_slots_moved := offload.slot_bytes != history.offloaded:
            # The failures that shaped other plans had another amount of free memory.
            history.offloaded = offload.slot_bytes
            history.forget_failures(math.inf)
        return have_slots_moved or offload.weight_bytes != streamed

    def reserve(self, executor: Executor, plan: Plan, now: Situation) -> None:
        """Takes the plan's memory in one region, if the device's pool is still growing."""
        device = self._step.device
        size = (
            block_to_reserve(plan, now, largest_tried[device])
            if grows_within_a_limit(device)
            else 0
        )
        if size:
            # During inference, other threads may be reading the same variables.
            reserve(device, size, executor.variables() if self._step.phase == "train" else [])
