"""The user's own steps, losses, layers and metrics are exact under a split, and are called so."""

import pytest
import tensorflow as tf

from tests.support import steps
from tests.support.jobs import (
    BATCH,
    REACTIVE,
    TIGHT_MIB,
    Job,
    classifier,
    classify,
    compiled,
    hidden,
    keras,
    layers,
)
from tests.support.steps import crossentropy, own


class AddsASum(layers.Layer):
    def call(self, x):
        self.add_loss(1e-3 * tf.reduce_sum(x**2))
        return x


class Worst(keras.metrics.Sum):
    def update_state(self, y, predictions, sample_weight=None):
        super().update_state(tf.reduce_max(predictions))


def scaled_by_the_best(y, predictions):
    return crossentropy(y, predictions) / tf.reduce_max(predictions)


JOBS = {
    "tracked": own(steps.Tracked),
    "summed": own(steps.Summed),
    "decorated": own(steps.Decorated),
    "nested-update": own(steps.NestedUpdate),
    "clipping": own(steps.Clipping),
    "loss-and-metric": Job(lambda: classifier(loss=scaled_by_the_best, metrics=[Worst()])),
    "added-loss": Job(lambda: classifier(middle=lambda x: hidden(AddsASum()(layers.Dense(4)(x))))),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_planned_split_is_exact(job, pool):
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded()

    assert run.report.micro_batch_size < BATCH
    job.assert_same(run, reference)
    assert run.report.exact, run.report.caveats


def test_a_step_that_needs_a_static_batch_size_is_exact(pool):
    with pool.leaving(TIGHT_MIB):
        run = own(steps.StaticBatch).guarded()

    assert run.report.micro_batch_size < BATCH
    own(steps.OwnStep).assert_same(run, own(steps.OwnStep).plain())
    assert run.report.exact and run.report.failed_allocations == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", [steps.OwnStep, steps.Alternating])
def test_recovers_from_a_real_failure(kind, pool):
    job = own(kind)
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(REACTIVE)

    assert run.report.failed_allocations >= 1
    assert run.report.micro_batch_size < BATCH
    job.assert_same(run, reference)
    assert run.report.exact, run.report.caveats


@pytest.mark.parametrize("kind", [steps.Alternating, steps.NestedUpdate])
def test_a_step_that_cannot_wait_for_its_update_is_plain_while_it_fits(kind):
    job = own(kind)
    run = job.guarded()

    job.assert_same(run, job.plain(), tolerance=1e-5)
    assert run.report.exact


@pytest.mark.slow
def test_mixed_precision_is_as_close_as_float16_allows(pool):
    def build():
        inputs = keras.Input((None, 4))
        features = hidden(hidden(inputs, dtype="mixed_float16")[..., :8], dtype="mixed_float16")
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1))
        return compiled(keras.Model(inputs, classify(features)), optimizer)

    job = Job(build)
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(REACTIVE)

    assert run.report.failed_allocations >= 1
    job.assert_same(run, reference)
