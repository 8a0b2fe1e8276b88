"""Losses that join samples end at the uncapped run's weights, with a batch four times too large."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support import isolation, losses, memory
from tests.support.jobs import (
    LENGTH,
    Job,
    classifier,
    codes,
    compiled,
    hidden,
    keras,
    layers,
    only_keras3,
    sequences,
)
from tests.support.networks import plain_run_and_peak

BATCH = 256
PLAIN_XLA = """
import sys
from tests.execution.microbatch.test_coupled_losses import job_for, losses, memory

with memory.Pool().leaving(float(sys.argv[2]), for_data=1):
    job_for(getattr(losses, sys.argv[1]), xla=True).plain()
"""


def model_for(loss, xla):
    inputs = keras.Input((None, 4))
    if loss in losses.OF_VECTORS:
        outputs = layers.Dense(8)(layers.GlobalAveragePooling1D()(hidden(inputs)))
    elif loss in losses.OF_MASKS:
        outputs = layers.Dense(1)(hidden(inputs))
    else:  # The logits are what does not fit.
        outputs = layers.Dense(256)(layers.Dense(8, "tanh")(inputs))
    model = keras.Model(inputs, outputs)
    return compiled(model, keras.optimizers.SGD(0.05), loss, metrics=None, jit_compile=xla)


def data_for(loss):
    """Sorted, so that the first micro-batches have small values and no labelled token."""
    ramp = np.tile(np.linspace(-0.5, 1, BATCH, dtype="float32"), 2)[:, None, None]
    x = sequences(2 * BATCH)[0] * (1 + ramp)
    if loss in losses.OF_VECTORS:
        y = x[:, :2].reshape(-1, 8)
    elif loss in losses.OF_MASKS:
        y = (x[..., :1] > 1 - ramp).astype("float32")
    else:
        y = np.where(np.arange(LENGTH) < LENGTH * ramp[..., 0], x.argmax(-1), losses.IGNORED)
    return {"x": x, "y": y, "batch_size": BATCH, "shuffle": False, "epochs": 1}


def job_for(loss, xla=False):
    return Job(partial(model_for, loss, xla), partial(data_for, loss))


def cases():
    quick = (losses.dice, False), (losses.simclr, False), (losses.selected_tokens, False)
    for loss in losses.OF_MASKS + losses.OF_VECTORS + losses.OF_TOKENS:
        for xla in (False, True):
            marks = [] if (loss, xla) in quick else [pytest.mark.sweep]
            if xla and loss is losses.selected_tokens:  # TensorFlow 2.15 cannot compile it.
                marks.append(only_keras3)
            yield pytest.param(loss, xla, id=loss.__name__ + "-xla" * xla, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "xla"), list(cases()))
def test_a_quarter_of_the_memory_gives_the_same_result(loss, xla, pool):
    job = job_for(loss, xla)
    reference, peak = plain_run_and_peak(pool, job)
    quarter = peak / 4
    if xla:  # Apart, since plain XLA may abort the process after a failed allocation.
        control = isolation.python("-c", PLAIN_XLA, loss.__name__, quarter, env=memory.CAPPED_CPU)
        assert control.returncode != 0 and "ran out of memory" in control.stderr
    else:
        with pool.leaving(quarter, for_data=1):
            job.assert_plain_fails()
    with pool.leaving(quarter, for_data=1):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.exact, run.report.caveats
    assert run.report.micro_batch_size <= BATCH / 3
    assert run.report.plan.two_pass == (loss not in losses.OF_TOKENS)


# On a busy CPU, a deep model's backward pass may hold more than its estimate and usual margin.
ROOMY = oomguard.Policy(headroom=0.35)


def deep_job():
    """Its first pass needs a small share of what the second does."""

    def build():
        x = inputs = keras.Input((None, 4))
        for _ in range(10):
            x = layers.Dense(32, "tanh")(x)
        outputs = layers.Dense(8)(layers.GlobalAveragePooling1D()(x))
        return compiled(keras.Model(inputs, outputs), loss=losses.info_nce, metrics=None)

    return Job(build, partial(data_for, losses.info_nce))


@pytest.mark.slow
def test_a_deep_model_runs_in_two_passes(pool):
    job = deep_job()
    reference, peak = plain_run_and_peak(pool, job)
    with pool.leaving(peak / 4, for_data=1):
        run = job.guarded(ROOMY)

    job.assert_same(run, reference)
    assert run.report.plan.two_pass and run.report.failed_allocations == 0


@pytest.mark.slow
@pytest.mark.any_version
def test_a_narrow_batch_norm_ahead_of_a_wide_layer_needs_no_recomputation(pool):
    def middle(x):
        return hidden(layers.BatchNormalization()(layers.Dense(4)(x)))

    job = Job(lambda: classifier(middle=middle))
    reference = job.plain()
    with pool.leaving(5, for_data=1):
        job.assert_plain_fails()
    with pool.leaving(5, for_data=1):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.exact and run.report.plan.partitioned and not run.report.plan.recompute


def test_evaluate_logs_the_whole_batchs_loss(pool):
    job, guard = job_for(losses.info_nce), oomguard.OOMGuard()
    model, data = job.model(), job.data()
    expected = model.evaluate(data["x"], data["y"], BATCH, 0)
    with pool.leaving(8, for_data=1):
        loss = oomguard.evaluate(model, data["x"], data["y"], BATCH, 0, callbacks=[guard])

    assert loss == pytest.approx(expected, 1e-5)
    assert guard.report.exact and guard.report.micro_batch_size < BATCH


def test_labels_that_broadcast_against_every_prediction_get_a_warning(pool):
    def build():
        inputs = keras.Input((None, 4))
        pooled = layers.GlobalAveragePooling1D(keepdims=True)(hidden(inputs))
        return compiled(keras.Model(inputs, layers.Dense(2)(pooled)), loss="mse", metrics=None)

    job = Job(build, lambda: (data := data_for(losses.rmse)) | {"y": data["y"][:, :2]})
    with pool.leaving(12, for_data=1):
        run = job.guarded()

    job.assert_same(run, job.plain())
    assert run.report.exact and "outer-product" in codes(run.report.events)


def test_a_float16_overflow_of_the_whole_batch_skips_the_update(pool):
    """Each sample's gradient is within float16's range, and so is each micro-batch's sum."""

    def build():
        inputs = keras.Input((None, 4))
        wide = layers.Dense(256, "tanh", dtype="mixed_float16")(inputs)
        pooled = layers.GlobalAveragePooling1D(dtype="mixed_float16")(wide)
        outputs = layers.Dense(1, dtype="mixed_float16")(pooled)
        optimizer = keras.mixed_precision.LossScaleOptimizer(
            keras.optimizers.SGD(), initial_scale=1.2e5
        )
        model = keras.Model(inputs, layers.Rescaling(1.0, dtype="float32")(outputs))
        return compiled(model, optimizer, lambda _, it: tf.reduce_mean(it), metrics=None)

    job = Job(build, partial(data_for, losses.rmse), {"steps_per_epoch": 1})
    with pool.leaving(6, for_data=1):
        run = job.guarded()

    assert run.report.micro_batch_size <= BATCH / 2
    np.testing.assert_array_equal(job.plain().weights, job.initial_weights())
    np.testing.assert_array_equal(run.weights, job.initial_weights())
