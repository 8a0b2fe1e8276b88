"""Under a cap at which plain Keras fails, recomputation ends at the uncapped run's weights.

`sweep.py` has more kinds of step.
"""

import json
import re
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support import networks
from tests.support.jobs import KERAS3, Job, codes, distance, flat, keras, on_batch
from tests.support.memory import MIB
from tests.support.networks import (
    BATCH,
    assert_recomputed_exactly,
    network,
    plain_run_and_peak,
    series,
)

pytestmark = pytest.mark.slow

ON_DEVICE = oomguard.Policy(offload=False)

ARCHITECTURES = {
    "residual": Job(partial(network, networks.residual), series),
    "u-shaped": Job(partial(network, networks.u_shaped), series),
    "densely-connected": Job(partial(network, networks.densely_connected), series),
    "transformer": Job(partial(network, networks.transformer), partial(series, 1)),
}
TOWER = Job(partial(network, networks.tower, length=8192), partial(series, 2, 8192))
SMALL = Job(partial(network, networks.shallow), series)


@pytest.mark.parametrize(
    "name",
    [
        "residual",
        pytest.param("transformer", marks=pytest.mark.any_version),
        pytest.param("u-shaped", marks=pytest.mark.any_version),
        pytest.param("densely-connected", marks=pytest.mark.sweep),
    ],
)
def test_the_batch_runs_whole(pool, name):
    job = ARCHITECTURES[name]
    reference, peak = plain_run_and_peak(pool, job)
    # On Keras 2, no schedule of the dense one has its margin in 0.7, which calls for chunks.
    mib = peak * (0.7 if KERAS3 or name != "densely-connected" else 0.77)
    with pool.leaving(mib, for_data=1):
        job.assert_plain_fails()
    with pool.leaving(mib, for_data=1):
        run = job.guarded(ON_DEVICE)

    assert_recomputed_exactly(job, run, reference)
    assert codes(run.report.events) == ["planned-recompute"]
    assert run.report.micro_batch_size == job.data()["batch_size"]
    assert run.report.failed_allocations == run.report.plan.recompute.host_bytes == 0


@pytest.mark.any_version
def test_a_sample_that_does_not_fit_alone_trains_in_the_memory_that_was_estimated(pool):
    reference, peak = plain_run_and_peak(pool, TOWER)
    data = TOWER.data()
    footprint = oomguard.estimate(TOWER.model(), data["x"], data["y"], data["batch_size"])
    mib = 4.57
    with pool.leaving(mib, for_data=1):
        TOWER.assert_plain_fails(batch_size=1)
    with pool.leaving(mib, for_data=1):
        run = TOWER.guarded()

    assert mib < peak / 3 and footprint.plan(int(mib * 2**20)).recompute
    assert_recomputed_exactly(TOWER, run, reference)
    assert (run.report.micro_batch_size, run.report.failed_allocations) == (1, 0)
    schedule = json.loads(run.report.to_json())["plan"]["recompute"]
    assert schedule["slowdown"] > 1 and "stages" not in schedule


def test_a_failed_stage_is_undone_and_the_next_plan_is_tighter(pool):
    job = ARCHITECTURES["residual"]
    # A measured peak can be a fifth higher by the threads' luck, and the batch would then fit.
    reference, peak = job.plain(), oomguard.estimate(job.model(), batch_size=BATCH).peak / MIB
    ballast = pool.ballast(leaving=peak * 0.9, for_data=1)

    def squeeze():
        ballast.clear()
        ballast.extend(pool.ballast(leaving=peak * 0.5, for_data=1))

    try:
        run = job.guarded(callbacks=[on_batch(1, squeeze)])
    finally:
        ballast.clear()

    assert codes(run.report.events)[:2] == ["planned-recompute", "recompute-after-oom"]
    assert (run.report.failed_allocations, run.report.micro_batch_size) == (1, BATCH)
    if KERAS3:
        assert_recomputed_exactly(job, run, reference)
    else:  # Keras 2's Dropout keeps its place in the kernel, where nothing can restore it.
        assert codes(run.report.caveats) == ["random-draws"]


@pytest.mark.any_version
def test_a_custom_loop_under_xla_needs_no_caveat(pool):
    def train(decorate):
        model = SMALL.model()

        @decorate(model.optimizer)
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = keras.losses.SparseCategoricalCrossentropy()(y, model(x, training=True))
            weights = model.trainable_weights
            model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        data = series(samples=BATCH)
        losses = [float(step(data["x"], data["y"])) for _ in range(2)]
        return losses, flat(model.weights), step

    expected_losses, expected, _ = train(lambda _: tf.function)
    with pool.leaving(6):
        losses, weights, step = train(partial(oomguard.step, jit_compile=True))

    assert codes(step.report.events) == ["planned-recompute"]
    assert step.report.exact and step.report.failed_allocations == 0
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    assert distance(weights, expected, flat(SMALL.model().weights)) < 1e-3


@pytest.mark.any_version
def test_require_exact_stops_before_any_update_and_says_what_would_fit(pool):
    model = SMALL.model()
    before = flat(model.weights)
    policy = oomguard.Policy(require_exact=True, recompute=False)
    with pool.leaving(2.5, for_data=1), pytest.raises(oomguard.OutOfMemoryError) as caught:
        oomguard.fit(model, **series(), verbose=0, policy=policy)

    advice = " ".join(caught.value.diagnosis.remedies)
    assert "require_exact=False" in advice and "BatchNorm" in advice
    assert re.search(r"batch size to \d+", advice)
    assert caught.value.report.exact
    np.testing.assert_array_equal(flat(model.weights), before)
