"""The plan that each shape of batch runs by, from its adoption until a better one is due."""

from collections.abc import Hashable
from dataclasses import dataclass

from oomguard._execution.announcer import Announcer
from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.history import History
from oomguard._execution.monitor import Monitor
from oomguard._execution.residence import NoRoomToReturnError, Residence
from oomguard._execution.step import Step
from oomguard._planning.calibration import budget_to_grow_into, has_eased, is_worth_switching
from oomguard._planning.changes import fitting_plan
from oomguard._planning.plan import Plan
from oomguard._planning.situation import Situation
from oomguard._planning.sizes import micro_batch_count
from oomguard._report import Reporter

_MOST_SHAPES = 1024


@dataclass
class Adopted:
    """The plan for batches of one shape.

    Attributes:
        budget: What was free for the step when the plan was adopted.
        is_estimated: Whether it rests on an estimate, which a measured peak can correct.
        runs: How many batches have run by it.
    """

    executor: Executor
    plan: Plan
    budget: int
    is_estimated: bool
    runs: int = 0


class AdoptedPlans:
    """Keeps one step's plans. A batch whose plan has been forgotten is planned again."""

    def __init__(
        self,
        step: Step,
        reporter: Reporter,
        monitor: Monitor,
        history: History,
        residence: Residence,
    ) -> None:
        self._step, self._reporter, self._monitor = step, reporter, monitor
        self._history, self._residence = history, residence
        self.announcer = Announcer(reporter)
        self._by_key: dict[Hashable, Adopted] = {}
        self._largest_batch = 0

    def get(self, key: Hashable) -> Adopted | None:
        return self._by_key.get(key)

    def forget(self, key: Hashable) -> None:
        """Forgets all plans, except others that run unguarded, which took a dry run."""
        self._by_key.pop(key, None)
        self._by_key = {other: it for other, it in self._by_key.items() if not it.plan.guarded}

    def clear(self, *, with_smaller_batches: bool = False) -> None:
        self._by_key.clear()
        if with_smaller_batches:
            self._largest_batch = 0

    def adopt(
        self, key: Hashable, executor: Executor, plan: Plan, now: Situation, batch: Batch
    ) -> Adopted | None:
        """Moves the variables for `plan`, and announces it. None means that it is outdated."""
        try:
            if self._residence.place(executor, plan.offload):
                self.clear()
        except NoRoomToReturnError:
            self._reporter.report.failed_allocations += 1
            return None
        if executor.traces.waits_for_peers:
            self._reporter.event_once("unguarded", reason=executor.traces.why_not_split)
        partition = executor.rewrites.splitter.partition(batch) if plan.partitioned else None
        if partition and partition.outer_product:
            self._reporter.event_once("outer-product", name=partition.outer_product.name)
        self.announcer.adopted(plan, now, batch.shapes)
        if executor.updater.is_outdated:  # The step must be traced again.
            return None
        # Validation has sizes of its own, and a short last batch says nothing about the memory.
        if batch.bytes >= self._largest_batch and not self._step.is_validation:
            self._largest_batch = batch.bytes
            self._reporter.plan(plan)
            if self._monitor.on_size:
                self._monitor.on_size(plan.micro_batch_size)

        variables = now.memory.variables(plan) or 0
        is_plain = plan.guarded and not plan.recompute
        is_estimated = is_plain and now.policy.plan_ahead and now.memory.step(plan) is not None
        if is_estimated and plan == now.whole and not plan.offload:
            executor.calibration.note_fit(batch.shapes_at(batch.size), now.peak(plan) - variables)
        if len(self._by_key) == _MOST_SHAPES:
            self.clear()
        self._by_key[key] = Adopted(executor, plan, now.budget - variables, is_estimated)
        return self._by_key[key]

    def learn(self, key: Hashable, adopted: Adopted, batch: Batch) -> None:
        """Corrects the estimates by a batch that went well, and lets micro-batches grow."""
        adopted.runs += 1
        executor, plan, monitor = adopted.executor, adopted.plan, self._monitor
        step, count = self._step, micro_batch_count(batch.size, plan.micro_batch_size)
        if step.phase == "train":
            monitor.most_micro_batches = max(monitor.most_micro_batches, count)
        if executor.step.jit_compile and adopted.runs <= 2:
            monitor.note_xla_run(step.device, step.phase, batch.bytes, is_first=adopted.runs == 1)
        if not (count > 1 or adopted.runs <= 2 or monitor.is_due()):
            return
        # Only a plan that could be relaxed needs to know what other processes have freed.
        is_restricted = count > 1 or plan.recompute or plan.tile or not plan.guarded
        memory = (monitor.read if is_restricted else monitor.glance)(step.device)
        is_measured = adopted.runs == 2 and adopted.is_estimated
        if is_restricted and has_eased(adopted.budget, memory.available):
            self.forget(key)
        elif is_measured and memory.peak and memory.in_use is not None:
            model = self._history.memory_model(executor, batch, adopted.budget)
            executor.calibration.learn(model, plan, memory.peak - memory.in_use, adopted.budget)
            if count > 1 and self._has_a_better_plan(adopted, batch):
                del self._by_key[key]

    def _has_a_better_plan(self, adopted: Adopted, batch: Batch) -> bool:
        """Whether fewer micro-batches would fit, with their margin and some to spare."""
        executor, compiles = adopted.executor, adopted.executor.step.jit_compile
        budget = budget_to_grow_into(self._monitor.read(self._step.device).available)
        new = fitting_plan(self._history.situation(executor, batch, (), budget))
        return bool(new and is_worth_switching(batch.size, adopted.plan, new, compiles=compiles))
