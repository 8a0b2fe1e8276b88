"""Models whose weights, and not their activations, fill the memory."""

import gc
import re
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._compat.keras import optimizers
from oomguard._execution.costs import StepCosts
from tests.support import isolation
from tests.support.jobs import KERAS3, REACTIVE, Job, compiled, flat, keras, layers, on_batch
from tests.support.memory import CAPPED_CPU, MIB

DEPTH, WEIGHTS_MIB = 12, 12
NO_OFFLOAD = oomguard.Policy(offload=False)
SGD_SLOTS_MIB = 0 if KERAS3 else WEIGHTS_MIB  # Keras 2 keeps momentums even when it uses none.


def deep(optimizer, **options):
    def build():
        stack = [layers.Dense(512, activation="tanh") for _ in range(DEPTH)]
        model = keras.Sequential([keras.Input((512,)), *stack])
        return compiled(model, optimizer(), "mse", metrics=None, **options)

    return build


def rows(batch_size, batches=3):
    x = np.random.default_rng(0).normal(size=(batch_size * batches, 512)).astype("float32")
    return lambda: {"x": x, "y": np.tanh(x), "batch_size": batch_size, "shuffle": False}


def sgd():
    return keras.optimizers.SGD(0.5)


def adam():
    return keras.optimizers.Adam(1e-3, epsilon=1e-4, weight_decay=0.01, use_ema=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [NO_OFFLOAD, replace(REACTIVE, offload=False)], ids=["ahead", "reactive"]
)
@pytest.mark.any_version
def test_a_job_that_plain_finishes_runs_with_no_memory_for_the_gradients(policy, pool):
    job = Job(deep(sgd), rows(4), {"epochs": 1})
    budget = 1.75 * WEIGHTS_MIB + SGD_SLOTS_MIB
    with pool.leaving(budget):
        reference = job.plain()
        del reference.model
    with pool.leaving(budget):
        run = job.guarded(policy)

    job.assert_same(run, reference, tolerance=1e-5)
    assert [(event.action, event.code) for event in run.report.events] == [("stock", "unguarded")]


@pytest.mark.any_version
def test_a_job_that_plain_finishes_runs_with_no_memory_to_undo_its_averaged_copy(pool):
    class Averaging(keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.average = deep(sgd)(), deep(sgd)()
            self.average.trainable = False

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.net(data[0]) - data[1]) ** 2)
            weights = self.net.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            for weight, average in zip(weights, self.average.weights, strict=True):
                average.assign(0.9 * average + 0.1 * weight)
            return {"own": loss}

    def averages(fit):
        keras.utils.set_random_seed(0)
        model = compiled(Averaging(), keras.optimizers.Adam(), None, metrics=None)
        with pool.leaving(3.8 * WEIGHTS_MIB):
            history = fit(model, **rows(4)(), verbose=0)
        return flat(model.average.weights), getattr(history, "report", None)

    (expected, _), (found, report) = averages(keras.Model.fit), averages(oomguard.fit)

    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert report.exact and report.failed_allocations == 0


@pytest.mark.slow
@pytest.mark.any_version
def test_splitting_takes_one_copy_of_the_gradients(pool):
    job = Job(deep(sgd), rows(1024, 1), {"epochs": 2})
    reference, budget = job.plain(), 2.9 * WEIGHTS_MIB + SGD_SLOTS_MIB
    with pool.leaving(budget):
        job.assert_plain_fails()
    with pool.leaving(budget):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.failed_allocations == 0


def test_the_update_works_on_one_variable_at_a_time(pool):
    gc.collect()
    between_steps = []
    watch = on_batch(4, lambda: between_steps.append(pool.in_use() / MIB))
    logs = Job(deep(adam), rows(4)).guarded(callbacks=[watch]).history

    temporaries = logs["peak_memory_mib"][1] - between_steps[0] - WEIGHTS_MIB
    assert temporaries < 5 * WEIGHTS_MIB / DEPTH


def test_slots_that_cannot_fit_are_never_allocated(pool):
    model = Job(deep(adam)).model()
    before = flat(model.weights)
    with pool.leaving(2 * WEIGHTS_MIB), pytest.raises(oomguard.OutOfMemoryError) as caught:
        oomguard.fit(model, **rows(4)(), verbose=0, policy=NO_OFFLOAD)

    assert caught.value.report.failed_allocations == 0
    assert "Policy(offload=True)" in str(caught.value)
    assert "Adam" in str(caught.value) and not optimizers.is_built(model.optimizer)
    np.testing.assert_array_equal(flat(model.weights), before)
    model.fit(**rows(4)(), verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 3


@pytest.mark.slow
def test_an_update_cut_short_is_reported(pool):
    class Hungry(keras.optimizers.SGD):
        """Asks for 4 GiB at its second update, by a size that no estimate can see."""

        def update_step(self, gradient, *rest):
            size = tf.cast(self.iterations, tf.int32) * 2**30 + 1
            if gradient.shape.rank == 1:
                gradient += 0 * tf.reduce_max(tf.random.uniform([size]))
            super().update_step(gradient, *rest)

    def build():
        model = keras.Sequential([keras.Input((512,)), layers.Dense(512)])
        return compiled(model, Hungry(), "mse", metrics=None)

    with pytest.raises(oomguard.OutOfMemoryError, match="cut short") as caught:
        Job(build, rows(4)).guarded()

    assert not caught.value.weights_intact
    assert isinstance(caught.value.__cause__, tf.errors.ResourceExhaustedError)
    assert caught.value.report.events[-1].step == 1


def one_large_layer():
    """Returns the final error's cause and text, or the report of a run that finishes."""
    model = keras.Sequential([keras.Input((512,)), layers.Dense(20_000)])
    compiled(model, keras.optimizers.Adam(), "mse", metrics=None)
    x, y = np.ones((16, 512), "float32"), np.ones((16, 20_000), "float32")
    try:
        return oomguard.fit(model, x, y, batch_size=8, verbose=0, policy=NO_OFFLOAD).report
    except oomguard.OutOfMemoryError as error:
        return error.diagnosis.cause, str(error)


@pytest.mark.slow
@pytest.mark.any_version
def test_an_update_that_does_not_fit_is_blamed_and_the_limit_advised_works():
    def under(mib):
        cap = {**CAPPED_CPU, "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(mib)}
        return isolation.isolated(one_large_layer, env=cap)

    causes, texts = zip(under(175), under(205), strict=True)
    # Each error gives one limit. The allocator's padding is in use too, so the two may differ.
    [first], [second] = (set(re.findall(r"(\d+)MiB", text)) for text in texts)

    assert causes == ("model-too-large",) * 2
    assert not any("sample" in text for text in texts)
    assert under(min(first, second)).failed_allocations == 0


@pytest.mark.slow
def test_slots_that_fail_leave_the_optimizer_unbuilt(pool, tmp_path, monkeypatch):
    # As if the memory had gone between the plan and the slots.
    monkeypatch.setattr(StepCosts, "variables", lambda *_: -(2**30))
    model = Job(deep(keras.optimizers.Adam)).model()

    @oomguard.step(model.optimizer)
    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        weights = model.trainable_weights
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    x, before = np.ones((2, 512), "float32"), pool.in_use()
    with pool.leaving(WEIGHTS_MIB), pytest.raises(oomguard.OutOfMemoryError) as caught:
        train_step(x)

    assert caught.value.weights_intact and caught.value.report.failed_allocations == 1
    assert pool.in_use() - before < MIB
    train_step(x)
    assert int(model.optimizer.iterations.numpy()) == 1
    assert len(model.optimizer.variables) > 2 * len(model.trainable_weights)
    tf.train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "optimizer"))
