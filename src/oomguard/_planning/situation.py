"""Everything that the planner knows about one batch, in the terms that its search asks about."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from oomguard._planning.memory import MemoryModel
from oomguard._planning.plan import Limits, Offload, Plan, Sizing, StepTraits
from oomguard._planning.sizes import allowed_sizes, largest_that_fits
from oomguard._planning.tiles import MOST_WORK, tile_shapes, work_ratio
from oomguard._policy import Policy

# An estimate may be too high, so an unguarded step is tried if this share of it fits.
BENEFIT_OF_DOUBT = 0.8
# After a failure, a schedule may take at most this share of the estimate that proved too low.
_TIGHTER = 0.8
# How often `Limits.whole` and `Limits.loop` go into the free memory, from coarse to fine.
_SHARES_OF_FREE_MEMORY = [(4, 2), (8, 2), (8, 3), (8, 6), (16, 2), (16, 4), (16, 12), (32, 12)]
# The allocator may give a tensor twice its size, and a loop's tensors are cheap to make smaller.
_CHUNKS_IN_FREE_MEMORY = 8
# If loops that repeat their work are slower than this, those that use the host are tried too.
_WORTH_SPILLING = 1.5


@dataclass(frozen=True)
class Situation:
    """A batch that needs a plan.

    Attributes:
        failed: The plans that have run out of memory on this batch.
        budget: The free bytes on the device.
        describe: Does what `changed` does, for a job whose traits and costs change too.
        exports_gradients: Whether its plans send each gradient to the host as it is produced.
        row_bytes: That of its plans' `Offload`.
    """

    failed: Sequence[Plan]
    memory: MemoryModel
    budget: int
    step: StepTraits
    policy: Policy
    describe: Callable[[Policy, int, int], "Situation"] | None = None
    exports_gradients: bool = False
    row_bytes: int = 0

    def changed(self, policy: Policy, budget: int, batch_size: int) -> "Situation":
        """Returns the job as it would be with these three, before any plan has failed on it."""
        if self.describe:
            return self.describe(policy, budget, batch_size)
        memory = MemoryModel(self.memory.costs, batch_size, policy.headroom)
        return Situation((), memory, budget, replace(self.step, batch_size=batch_size), policy)

    def plan(self, size: int) -> Plan:
        """Returns the guarded plan for micro-batches of `size`, at the present scale and device."""
        step, is_split = self.step, size < self.step.batch_size
        wants_one_update = self.policy.accumulate or step.must_accumulate
        passes = self._exact_passes if is_split and wants_one_update else 0
        return Plan(
            size,
            accumulate=bool(passes) or (step.can_accumulate and wants_one_update) or not is_split,
            partitioned=bool(passes),
            two_pass=passes > 1,
            scale=step.scale,
            cpu_fallback=step.cpu_fallback,
            offload=Offload(step.offloaded, self.exports_gradients, step.streamed, self.row_bytes),
        )

    @property
    def whole(self) -> Plan:
        return self.plan(self.step.batch_size)

    @property
    def smallest(self) -> Plan:
        return self.plan(self.allowed_sizes[-1])

    @property
    def unguarded(self) -> Plan:
        return replace(self.whole, guarded=False, offload=Offload(weight_bytes=self.step.streamed))

    @property
    def has_failed(self) -> bool:
        """Whether memory has run out, on this batch or on an earlier one."""
        return bool(self.failed or self.step.failed_size or self.step.failed_pool)

    @property
    def failed_sizes(self) -> list[int]:
        """The micro-batch sizes that have failed at the present scale, device and offload."""
        here = self.step.scale, self.step.cpu_fallback
        return [
            plan.micro_batch_size
            for plan in self.failed
            if plan.guarded
            and (plan.scale, plan.cpu_fallback) == here
            and plan.offload.slot_bytes >= self.step.offloaded
            # A partition that has been given up says nothing about the other way to split.
            if not plan.partitioned or self._exact_passes
        ]

    @cached_property
    def sizes(self) -> list[int]:
        """The sizes still worth trying, largest first: at most half of any size that failed."""
        allowed = self.allowed_sizes
        if any(size <= allowed[-1] for size in self.failed_sizes):
            return []
        too_large = min([*self.failed_sizes, self.step.failed_size or math.inf])
        if too_large > self.step.batch_size:
            return allowed
        halved = min(math.ceil(too_large / 2), too_large - 1)
        return [size for size in allowed if size <= halved] or allowed[-1:]

    @property
    def may_run_whole(self) -> bool:
        """Whether no failure rules that out. Unlike `sizes`, it needs no analysis of the step."""
        return not (self.failed or self.step.failed_size) or self.step.batch_size in self.sizes

    @property
    def fits_whole(self) -> bool:
        return self.may_run_whole and self.peak(self.whole) <= self.budget

    def largest(self, need: Callable[[Plan], int], limit: float) -> Plan | None:
        """Returns the plan with the largest micro-batches whose `need` is within `limit`."""
        sizes = [size for size in self.sizes if size < self.step.batch_size]
        guess = self.step.batch_size * limit / max(need(self.whole), 1)
        size = largest_that_fits(sizes, lambda size: need(self.plan(size)) <= limit, guess)
        return self.plan(size) if size else None

    @property
    def can_recompute(self) -> bool:
        return self.policy.recompute and self.step.can_recompute

    def chunked(self, base: Plan) -> Iterator[Plan]:
        """Yields `base` with its large tensors in chunks, from the coarsest way to the finest."""
        if not (self.policy.recompute and self.step.can_chunk):
            return
        costs, taken = self.memory.costs, self.memory.variables(base) or 0
        taken += costs.beside_schedule(base) - costs.batch_on_device(base)
        free = int(min(self.budget - taken, self.disproved_peak(base) * _TIGHTER))
        if free < _SHARES_OF_FREE_MEMORY[-1][0]:
            return
        for whole, loop in _SHARES_OF_FREE_MEMORY:
            limits = Limits(free // whole, free // loop, free // _CHUNKS_IN_FREE_MEMORY)
            found = [self.memory.chunked(base, limits)]
            first = found[0] and found[0].chunking
            if self.policy.offload and (
                not first or first.leaves_whole or first.slowdown > _WORTH_SPILLING
            ):
                spilling = self.memory.chunked(base, limits._replace(spills=True))
                found += [spilling] if spilling and self.host_has_room(spilling) else []
            yield from sorted(filter(None, found), key=lambda plan: plan.slowdown)

    @cached_property
    def _exact_passes(self) -> int:
        return self.step.exact_passes()

    @cached_property
    def why_split_is_inexact(self) -> str | None:
        return self.step.why_split_is_inexact()

    @property
    def avoids_splitting(self) -> bool:
        """Whether recomputation is preferred, because micro-batches would change the result."""
        return self.can_recompute and self.why_split_is_inexact is not None

    @property
    def exact_sizes(self) -> list[int]:
        """The sizes at which a step can run in stages with no change to the result."""
        if self.exports_gradients:  # Only a partitioned step adds up its gradients on the host.
            splits = self.plan(1).partitioned
        else:
            splits = self.why_split_is_inexact is None
        return self.allowed_sizes if splits else [self.step.batch_size]

    @property
    def leanest_bases(self) -> list[Plan]:
        """The plans to which a schedule is added when memory is tightest.

        They are the smallest exact micro-batches, and the whole batch, which sums no gradients.
        """
        # Streamed weights would cross again for each micro-batch.
        sizes = [] if self.uses_the_host_within_step else [self.exact_sizes[-1]]
        plans = map(self.plan, dict.fromkeys([*sizes, self.step.batch_size]))
        return [it for it in plans if not self.exports_gradients or self.host_has_room(it)]

    def recomputing(self, plan: Plan) -> Plan | None:
        """Returns `plan` with the least recomputation that fits, and is below what has failed."""
        return self.memory.recomputing(plan, self.budget, self.disproved_peak(plan) * _TIGHTER)

    def disproved_peak(self, plan: Plan) -> float:
        """Returns the lowest estimate that a real failure has shown to be too low for `plan`."""
        alike = [it for it in self.failed if it.offload >= plan.offload]
        peaks = [self.step.failed_pool, *(it.recompute.pool for it in alike if it.recompute)]
        has_failed = plan.micro_batch_size not in self.sizes and not plan.offload.gradients
        if has_failed and (step := self.memory.step(plan)):
            peaks.append(step.live if step.live <= self.budget else None)
        return min(filter(None, peaks), default=math.inf)

    @property
    def can_offload(self) -> bool:
        return self.policy.offload and not self.step.why_not_offload

    @property
    def offloads_within_step(self) -> bool:
        """Whether its plans offload the state of an update that lies within the step."""
        return self.step.goes_on and bool(self.whole.offload)

    @property
    def uses_the_host_within_step(self) -> bool:
        """Whether the step must be rewritten to reach its variables, which `chunked` does."""
        return bool(self.step.streamed) or self.offloads_within_step

    @cached_property
    def slot_levels(self) -> list[int]:
        """The bytes of slots that could be on the host, from the present amount up to all."""
        sizes = sorted(self.memory.slot_sizes(self.whole) or (), reverse=True)
        return [level for level in accumulate([0, *sizes]) if level >= self.step.offloaded] or [0]

    def host_has_room(self, plan: Plan) -> bool:
        needed = self.memory.host(plan)
        return needed is not None and needed <= self.memory.costs.host_budget

    def with_offloaded(self, slot_bytes: int) -> "Situation":
        """Returns the situation with more slots on the host, where earlier failures say little."""
        step = replace(self.step, offloaded=slot_bytes, failed_size=None, failed_pool=None)
        return self if slot_bytes == self.step.offloaded else replace(self, step=step)

    def with_gradients_exported(self) -> "Situation":
        """Returns the situation in which plans send each gradient to the host as it is produced."""
        return replace(self, step=replace(self.step, failed_pool=None), exports_gradients=True)

    def with_streamed(self, weight_bytes: int) -> "Situation":
        step = replace(self.step, streamed=weight_bytes, failed_size=None, failed_pool=None)
        return replace(self, step=step)

    @cached_property
    def tiled(self) -> list[Plan]:
        """The plans with tiles that are smaller than the smallest micro-batch, largest first."""
        axes = self.step.tileable().axes
        share = self.smallest.micro_batch_size / max(self.step.batch_size, 1)
        too_large = math.prod(axis.length for axis in axes) * share
        return [
            replace(self.whole, micro_batch_size=shape[0], tile=shape)
            for shape in tile_shapes(axes)
            if math.prod(shape) < too_large and work_ratio(axes, shape) <= MOST_WORK
        ]

    def peak(self, plan: Plan) -> int:
        return self.memory.peak(plan, with_step=self.policy.plan_ahead)

    def estimate(self, plan: Plan) -> int:
        return self.memory.estimate(plan, with_step=self.policy.plan_ahead)

    @property
    def update_is_tight(self) -> bool:
        """Whether the optimizer's update lacks its margin, which no smaller batch can change."""
        return self.memory.peak(self.smallest, with_step=False) > self.budget

    def floor(self, plan: Plan) -> float:
        """Returns the budget under which `plan` is not even tried.

        A failed forward or backward pass can be undone, so only variables and the update count.
        """
        variables = self.memory.variables(plan) or 0
        update = self.memory.estimate(plan, with_step=False) - variables
        return variables + update * (1 if plan.guarded else BENEFIT_OF_DOUBT)

    @property
    def why_split_is_refused(self) -> str | None:
        """Why the policy rules out smaller sizes, if it does."""
        step, policy = self.step, self.policy
        if policy.approximate or step.batch_size == 1:
            return None
        # These two are requests for a smaller batch.
        if step.sizing is Sizing.RESTART or not (policy.accumulate or step.must_accumulate):
            return "training would go on with a smaller batch" if policy.require_exact else None
        if not self.plan(1).accumulate:
            return "each micro-batch would make an update of its own"
        return self.why_split_is_inexact

    @cached_property
    def allowed_sizes(self) -> list[int]:
        if self.step.why_not_split or self.why_split_is_refused:
            return [self.step.batch_size]
        return allowed_sizes(self.step.batch_size, self.step.sizing, self.policy.min_batch_size)
