"""`@oomguard.retry`."""

import functools
import gc
import inspect
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

from oomguard._diagnosis.classify import diagnosis_of, is_out_of_memory, is_recoverable
from oomguard._diagnosis.explain import diagnose
from oomguard._diagnosis.result import Diagnosis
from oomguard._messages import caveat
from oomguard._planning.memory import Costs, MemoryModel
from oomguard._planning.plan import Plan, Sizing, StepTraits, Stop
from oomguard._planning.planner import next_plan
from oomguard._planning.situation import Situation
from oomguard._policy import Policy, policy_or_default
from oomguard._report import Report, Reporter

_Result = TypeVar("_Result")

_NOT_THE_BATCH = ("model-too-large", "dataset-on-device")


def retry(
    batch_size: int, *, policy: Policy | None = None
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Calls a function again with half the `batch_size` whenever it runs out of memory.

    The size goes to its parameter `batch_size`, or else to its first. Callers leave that one out.
    The function starts from the top each time, so it should build its own graph or model. After a
    call, the decorated function's `report` tells what was tried.

    Args:
        batch_size: The size to start from.
        policy: Only its `min_batch_size` and `require_exact` apply.
    """
    if isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral):
        raise TypeError(
            "`batch_size` should be a whole number, as in `@oomguard.retry(batch_size=64)`. "
            f"Received: {batch_size!r}"
        )
    if batch_size < 1:
        raise ValueError(f"`batch_size` should be 1 or more. Received: {batch_size}")
    given = policy_or_default(policy)
    chosen = Policy(min_batch_size=given.min_batch_size, require_exact=given.require_exact)

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        name, position = _size_parameter(function)

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> _Result:
            def call(size: int) -> _Result:
                if position is None or position > len(args):
                    return function(*args, **{**kwargs, name: size})
                return function(*args[:position], size, *args[position:], **kwargs)

            if name in kwargs:
                raise TypeError(f"`{name}` comes from `@oomguard.retry`. Leave it out of the call.")
            report = guarded.report = Report()
            return _restart_until_it_fits(call, int(batch_size), chosen, Reporter(report))

        return guarded

    return decorate


def _size_parameter(function: Callable[..., Any]) -> tuple[str, int | None]:
    """Returns the name of the parameter that takes the size, and its position if it has one."""
    parameters = inspect.signature(function).parameters
    names = list(parameters)
    own = [name for name in names if name not in ("self", "cls")]
    if not own:
        raise TypeError(
            "`@oomguard.retry` needs a function that takes the batch size. "
            f"Received one with no parameter for it: {function!r}"
        )
    name = "batch_size" if "batch_size" in parameters else own[0]
    by_name = parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    return name, None if by_name else names.index(name)


def _restart_until_it_fits(
    call: Callable[[int], _Result], asked: int, policy: Policy, reporter: Reporter
) -> _Result:
    # TensorFlow is imported by the call, not by decorating, so that `configure` can come between.
    from oomguard._execution.stop import release_tensors, stop_run
    from oomguard._integrations.retry_cleanup import Leftovers

    # The function is opaque, so nothing can be estimated, and only failures decide.
    traits = StepTraits(batch_size=asked, sizing=Sizing.RESTART)
    memory = MemoryModel(Costs(), asked, policy.headroom)
    plan, leftovers = Plan(asked), Leftovers()
    failed: list[Plan] = []
    diagnoses: list[Diagnosis] = []
    while True:
        size = plan.micro_batch_size
        try:
            result = call(size)
        except Exception as error:
            if diagnosis_of(error) or not is_out_of_memory(error):
                raise
            reporter.report.failed_allocations += 1
            failed.append(plan)
            diagnoses.append(diagnose(error))
            leftovers.discard()
            release_tensors(error)
            if reason := _why_not_the_batch(error, diagnoses, size):
                reporter.event("not-the-batch", reason=reason)
                stop_run(reporter, error)
            chosen = next_plan(Situation(failed, memory, 0, traits, policy))
            if isinstance(chosen, Stop):
                stop_run(reporter, error, chosen)
            plan = chosen
            reporter.event("retry", failed=size, size=plan.micro_batch_size)
        else:
            reporter.plan(plan)
            if size != asked:
                reporter.caveats(caveat("smaller-batch", size=size, asked=asked))
            return result
        gc.collect()  # Only now is the error gone, which holds the failed graph and its variables.


def _why_not_the_batch(error: Exception, failures: list[Diagnosis], size: int) -> str | None:
    latest = failures[-1]
    if not is_recoverable(error):
        return "what ran out is not TensorFlow's own pool"
    shapes = [failure.tensor_shape for failure in failures[-3:]]
    # Noise for a batch looks like a weight's initial value, until a smaller batch fails on it too.
    shape = latest.tensor_shape
    may_be_a_batch = shape and shape[0] % size == 0 and shapes[-2:] != [shape] * 2
    rules_out_the_batch = (
        latest.cause in _NOT_THE_BATCH and "batch-too-large" not in latest.other_causes
    )
    if rules_out_the_batch and not may_be_a_batch:
        return "what failed is a weight, an optimizer's state or a whole data set"
    # Once might be chance: the tensor that fails is only the last straw.
    if shape and shapes == [shape] * 3:
        return f"a tensor of shape {shape} has failed at three sizes"
    return None
