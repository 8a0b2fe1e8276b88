"""Generated steps, with attempts that fail at random points, against the plain step."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._execution import guard
from oomguard._execution.executor import Executor
from oomguard._patching import intercepted
from oomguard._planning.plan import Plan
from tests.support.generated import SAMPLES, TRIPPED, GeneratedStep

OOM = "OOM when allocating tensor with shape[12,256] and type float"


def plain_run(seed):
    step = GeneratedStep(seed)
    function = tf.function(step.__call__, autograph=False)
    return {"logs": [function(*batch) for batch in step.data()], **step.state()}


def guarded_run(seed):
    """Fails the first batch once, and one batch again. Some seeds rule out splits, or offload."""
    step, choices = GeneratedStep(seed), random.Random(-seed)
    policy = oomguard.Policy(plan_ahead=False, min_batch_size=choices.choice([1, 1, 1, SAMPLES]))
    offloads, failures = choices.random() < 0.3, [1, 0, 0]
    failures[choices.randrange(3)] += policy.min_batch_size == 1

    def run(original, executor, plan, batch):
        step.fuse.assign(choices.choice([0, *range(2, step.points)]) if failures[0] else -1)
        try:
            return original(executor, plan, batch)
        except Exception as error:
            if TRIPPED not in str(getattr(error, "cause", error)):
                raise
            failures[0] -= 1
            raise tf.errors.ResourceExhaustedError(None, None, OOM) from None
        finally:
            step.fuse.assign(-1)

    def next_plan(original, now):
        plan = original(now)
        if offloads and isinstance(plan, Plan) and plan.guarded and now.can_offload:
            return replace(plan, offload=replace(plan.offload, slot_bytes=now.slot_levels[-1]))
        return plan

    function, logs = oomguard.step(step.optimizer, policy=policy)(step.__call__), []
    with intercepted(Executor, "run", run), intercepted(guard, "next_plan", next_plan):
        for batch in step.data():
            logs.append(function(*batch))
            failures.pop(0)
    return {"logs": logs, **step.state()}, function.report


def seeds(quick, total, also):
    return [
        pytest.param(it, marks=() if it < quick or it in also else pytest.mark.sweep)
        for it in range(total)
    ]


# In seed 60, a stage uses a size that rests on a wrong guess, ahead of the stage that checks it.
@pytest.mark.parametrize(
    "seed", seeds(8, int(os.environ.get("OOMGUARD_TESTS_STEPS", 200)), also=[60])
)
def test_weights_slots_logs_and_effects_are_those_of_the_plain_step(seed):
    expected, (found, report) = plain_run(seed), guarded_run(seed)

    assert report.exact and report.failed_allocations >= 1, report
    assert "rewrite-failed" not in [event.code for event in report.events], report
    for name in expected:
        pairs = zip(*(tf.nest.flatten(it[name]) for it in (found, expected)), strict=True)
        for got, wanted in (map(np.asarray, pair) for pair in pairs):
            tolerance = 1e-6 + 1e-4 * np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=name)
