"""MirroredStrategy on two logical CPUs, which share one capped allocator."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._compat.keras.optimizers import raw
from tests.support import memory
from tests.support.isolation import isolated
from tests.support.jobs import (
    BATCH,
    REACTIVE,
    TIGHT_MIB,
    Job,
    Unbuilt,
    classifier,
    classify,
    compiled,
    distance,
    flat,
    hidden,
    keras,
    layers,
    only_keras2,
    sequences,
)

pytestmark = pytest.mark.slow

# Each replica gets a little under BATCH samples, and the last batch leaves one of them none.
GLOBAL_BATCH = 2 * BATCH


def two_cpus():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return memory.Pool(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def mirrored(strategy, build=classifier, samples=2 * GLOBAL_BATCH + 1):
    def in_scope():
        with strategy.scope():
            return build()

    x, y = sequences(samples)
    return Job(in_scope, lambda: {"x": x, "y": y, "batch_size": GLOBAL_BATCH, "shuffle": False})


def fit_evaluate_predict():
    pool, strategy = two_cpus()
    job = mirrored(strategy)
    x, y = sequences(2 * GLOBAL_BATCH + 1)
    reference = job.plain(validation_data=(x, y))
    size = 2 * GLOBAL_BATCH
    expected = reference.model.evaluate(x, y, size, 0), reference.model.predict(x, size, 0)
    with pool.leaving(TIGHT_MIB, for_data=2):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB, for_data=2):
        run = job.guarded(REACTIVE, validation_data=(x, y))
        results = (
            oomguard.evaluate(run.model, x, y, size, 0),
            oomguard.predict(run.model, x, size, 0),
        )

    job.assert_same(run, reference)
    assert run.report.failed_allocations >= 1
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3)


def single_batches():
    pool, strategy = two_cpus()
    job, report, (x, y) = mirrored(strategy), oomguard.Report(), sequences(GLOBAL_BATCH)
    reference, model = job.model(), job.model()
    logs = [reference.train_on_batch(x, y) for _ in range(2)]
    expected = reference.test_on_batch(x, y), reference.predict_on_batch(x)
    with pool.leaving(TIGHT_MIB, for_data=2), pytest.raises(tf.errors.ResourceExhaustedError):
        job.model().train_on_batch(x, y)
    with pool.leaving(TIGHT_MIB, for_data=2):
        found = [oomguard.train_on_batch(model, x, y, report=report) for _ in range(2)]
        results = oomguard.test_on_batch(model, x, y), oomguard.predict_on_batch(model, x)

    weights = [flat(it.trainable_weights) for it in (model, reference)]
    assert distance(*weights, job.initial_weights()) < 1e-3
    assert report.exact
    for result, wanted in zip((found, *results), (logs, *expected), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3)


def mixed_precision_through_the_callback():
    def build():
        inputs = keras.Input((None, 4))
        features = hidden(layers.Dense(4, dtype="mixed_float16")(inputs))
        optimizer = keras.mixed_precision.LossScaleOptimizer(
            keras.optimizers.SGD(0.1), dynamic_growth_steps=2, initial_scale=64.0
        )
        return compiled(keras.Model(inputs, classify(features)), optimizer)

    pool, strategy = two_cpus()
    job, guard = mirrored(strategy, build, 2 * GLOBAL_BATCH + 51), oomguard.OOMGuard(REACTIVE)
    reference = job.plain()
    with pool.leaving(TIGHT_MIB, for_data=2):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB, for_data=2):
        run = job.plain(callbacks=[guard])

    job.assert_same(run, reference)
    assert guard.report.failed_allocations >= 1


def weights_made_in_the_first_step():
    pool, strategy = two_cpus()
    job = mirrored(strategy, lambda: compiled(Unbuilt()))
    reference = job.plain()
    with pool.leaving(2 * TIGHT_MIB, for_data=2):
        run = job.guarded(oomguard.Policy(headroom=0.75))

    job.assert_same(run, reference)
    assert "plan" in run.actions()  # The replicas share a pool, so one may grow later.
    for first, second in map(strategy.experimental_local_results, map(raw, run.model.weights)):
        np.testing.assert_array_equal(first, second)


def own_step_returns_a_plain_loss():
    class OwnStep(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                losses = keras.losses.sparse_categorical_crossentropy(data[1], self(data[0]))
                loss = tf.nn.compute_average_loss(losses, global_batch_size=GLOBAL_BATCH)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"own": loss}

    _, strategy = two_cpus()
    job = mirrored(strategy, lambda: classifier(kind=OwnStep, metrics=None), 2 * GLOBAL_BATCH)
    job.assert_same(job.guarded(), job.plain())


def custom_loop():
    pool, strategy = two_cpus()
    job = mirrored(strategy)
    dataset = tf.data.Dataset.from_tensor_slices(sequences(2 * GLOBAL_BATCH + 1)).batch(
        GLOBAL_BATCH
    )

    def train(wrap):
        model = job.model()

        def step(batch):
            with tf.GradientTape() as tape:
                losses = keras.losses.sparse_categorical_crossentropy(batch[1], model(batch[0]))
                loss = tf.nn.compute_average_loss(losses, global_batch_size=GLOBAL_BATCH)
            weights = model.trainable_weights
            model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        run = wrap(step, model.optimizer)
        distributed = strategy.experimental_distribute_dataset(dataset)
        losses = [float(strategy.reduce("SUM", run(batch), None)) for batch in distributed]
        return flat(model.trainable_weights), losses

    def plain(step, _):
        return tf.function(lambda batch: strategy.run(step, (batch,)))

    def guarded(step, optimizer):
        return oomguard.step(optimizer, policy=REACTIVE)(step)

    def guarded_within_run(step, optimizer):
        run = oomguard.step(optimizer)(step)
        return lambda batch: strategy.run(run, (batch,))

    reference = train(plain)
    with pool.leaving(TIGHT_MIB, for_data=2), pytest.raises(tf.errors.ResourceExhaustedError):
        train(plain)
    for wrap in (guarded, guarded_within_run):
        with pool.leaving(TIGHT_MIB, for_data=2):
            weights, losses = train(wrap)
        assert distance(weights, reference[0], job.initial_weights()) < 1e-3
        np.testing.assert_allclose(losses, reference[1], rtol=1e-3)


def batch_norm_in_chunks():
    from tests.execution.chunking.test_batch_norm import DENSE, images, residual

    def build():
        with strategy.scope():
            return residual(DENSE)

    pool, strategy = two_cpus()
    data = images(602)
    # With nothing to learn, the gradients are so small that rounding puts plain Keras 5e-4 off.
    data["x"] += data["y"][:, None, None, None].astype("float32") - 7.5
    job = Job(build, lambda: data)
    reference, initial = job.plain(), flat(job.model().non_trainable_weights)
    with pool.leaving(10, for_data=6):
        job.assert_plain_fails()
    with pool.leaving(10, for_data=6):
        run = job.guarded()

    job.assert_same(run, reference)
    statistics = (flat(it.model.non_trainable_weights) for it in (run, reference))
    assert distance(*statistics, initial) < 1e-3
    assert run.report.plan.chunks and run.report.exact and not run.report.failed_allocations


def what_cannot_be_split_is_left_whole():
    _, strategy = two_cpus()
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with central.scope():
        optimizer = keras.optimizers.SGD()
    step = oomguard.step(optimizer)(lambda x: 2 * x)

    assert [float(doubled) for doubled in step(tf.constant(1.0)).values] == [2, 2]
    assert "under CentralStorageStrategy" in step.report.events[0].message

    def build():
        return classifier(middle=lambda x: layers.BatchNormalization(synchronized=True)(x))

    job = mirrored(strategy, build, 2 * GLOBAL_BATCH)
    run = job.guarded()

    job.assert_same(run, job.plain())
    assert run.actions() == ["stock"]
    assert "synchronised" in run.report.events[0].message


def a_layer_with_a_generator():
    """On Keras 2, its state is one variable for all replicas."""
    pool, strategy = two_cpus()

    def flipped(x):
        images = layers.RandomFlip("vertical", seed=1)(layers.Reshape((-1, 4, 1))(x))
        return hidden(layers.Reshape((-1, 4))(images))

    job = mirrored(strategy, lambda: classifier(middle=flipped), 2 * GLOBAL_BATCH)
    reference = job.plain()

    job.assert_same(job.guarded(), reference)
    with pool.leaving(TIGHT_MIB, for_data=2):
        job.assert_same(job.guarded(), reference)


@pytest.mark.parametrize(
    "check",
    [
        fit_evaluate_predict,
        pytest.param(single_batches, marks=pytest.mark.sweep),
        pytest.param(mixed_precision_through_the_callback, marks=pytest.mark.sweep),
        pytest.param(weights_made_in_the_first_step, marks=pytest.mark.sweep),
        own_step_returns_a_plain_loss,
        pytest.param(a_layer_with_a_generator, marks=only_keras2),
        pytest.param(batch_norm_in_chunks, marks=pytest.mark.sweep),
        pytest.param(custom_loop, marks=pytest.mark.any_version),
        pytest.param(what_cannot_be_split_is_left_whole, marks=pytest.mark.any_version),
    ],
)
def test_mirrored(check):
    isolated(check, env=memory.CAPPED_CPU)
