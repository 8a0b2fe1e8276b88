"""Letting a stage's operations run side by side on a CPU, as far as the memory allows.

Left to itself, TensorFlow starts all that it can at once, and needs more memory than was planned.
Run one at a time, operations leave cores idle. So each waits only until so many of the earlier ones
have finished that it fits, even if all those in between are still running.
"""

from dataclasses import replace

import numpy as np

from oomguard._planning.recompute.dataflow import Dataflow
from oomguard._planning.recompute.placement import Use, uses_in
from oomguard._planning.recompute.schedule import Schedule

# An operation that starts further ahead than this gains nothing, and its result leaves the cache.
_MOST_AHEAD = 12
# A large tensor that is freed late displaces the next ones. Up to this share of the budget, the
# pool has space for that.
_ROOMY_SHARE = 0.7
# Beyond it, overlap may add only this share of the largest working set.
_HARMLESS_SHARE = 1 / 16
# Closer to the floor, no tighter schedule could take over from one that the threads' order broke.
_CLEAR_OF_THE_FLOOR = 1.25


def with_overlap(flow: Dataflow, schedule: Schedule, limit: int) -> Schedule:
    """Returns `schedule` with as much overlap as is safe in a pool of `limit` bytes."""
    if not flow.may_overlap or limit < flow.floor * _CLEAR_OF_THE_FLOOR:
        return schedule
    fragmentation = schedule.pool - schedule.peak
    stages, held, peak = [], 0, schedule.peak
    for stage in schedule.stages:
        held += flow.bytes_of(stage.fetched)
        waits, most = _waits(flow, uses_in(flow, stage), held, limit - fragmentation)
        stages.append(replace(stage, waits=waits))
        peak = max(peak, most)
        held += flow.bytes_of(stage.outputs) - flow.bytes_of(stage.dropped + stage.offloaded)
    return replace(schedule, stages=tuple(stages), peak=peak, pool=peak + fragmentation)


def _waits(flow: Dataflow, uses: list[Use], held: int, budget: int) -> tuple[tuple[int, ...], int]:
    """Returns a stage's `waits`, and the most bytes that are live in any order they allow."""
    places = np.arange(len(uses))
    taken = held + np.cumsum([flow.bytes_of(it.allocated) + it.operation.scratch for it in uses])
    freed = np.cumsum([0, *(flow.bytes_of(it.freed) + it.operation.scratch for it in uses)])
    harmless = taken - freed[places] + flow.bottleneck.size * _HARMLESS_SHARE
    allowed = np.clip(harmless, budget * _ROOMY_SHARE, budget)
    for_memory = np.clip(np.searchsorted(freed, taken - allowed), places - _MOST_AHEAD, places)
    # An operation with state runs alone, as what depends on it may not show in the tensors.
    has_state = np.array([not use.operation.repeatable for use in uses])
    for_state = places * (has_state | np.roll(has_state, 1))
    for_overwriting = [use.overwrites_after for use in uses]
    waits = np.maximum.accumulate(np.max([for_memory, for_state, for_overwriting], axis=0))
    return tuple(waits.tolist()), int(np.max(taken - freed[waits]))
