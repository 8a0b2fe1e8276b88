"""Models whose slots and gradients do not fit, on the capped allocator."""

import functools
import gc
import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._compat.keras import optimizers
from oomguard._devices.host import host_memory
from oomguard._execution.offload import slots
from oomguard._execution.updater import Updater
from oomguard._patching import intercepted
from tests.support.jobs import Job, codes, compiled, distance, flat, keras, layers
from tests.support.memory import MIB

DEPTH, WIDTH = 20, 512
WEIGHTS_MIB = DEPTH * WIDTH * WIDTH * 4 / MIB


def adamw():
    return keras.optimizers.AdamW(1e-3, epsilon=1e-5, global_clipnorm=0.05)


def deep(optimizer=adamw, depth=DEPTH, **options):
    def build():
        x = inputs = keras.Input((WIDTH,))
        for _ in range(depth):
            x = x + 0.1 * layers.Dense(WIDTH, "tanh", use_bias=False)(x)
        return compiled(keras.Model(inputs, x), optimizer(), "mse", metrics=None, **options)

    return build


def rows(batch_size=8, batches=3):
    x = np.random.default_rng(0).normal(size=(batch_size * batches, WIDTH)).astype("float32")
    return lambda: {"x": x, "y": np.tanh(x), "batch_size": batch_size, "shuffle": False}


def reference_for(job):
    run = job.plain()
    del run.model
    gc.collect()
    return run


def assert_offloads(job, pool, times, policy=None, **extra):
    """Trains in `times` the size of the weights, and returns the run."""
    reference = reference_for(job)
    with pool.leaving(times * WEIGHTS_MIB):
        run = job.guarded(policy, **extra)
    job.assert_same(run, reference)
    assert run.report.exact and run.report.failed_allocations == 0
    assert "planned-offload" in codes(run.report.events)
    return run


@pytest.mark.slow
def test_adamw_with_global_clipping_trains_in_little_more_than_its_weights(pool):
    job = Job(deep(), rows(), {"epochs": 1})
    with pool.leaving(1.6 * WEIGHTS_MIB):
        job.assert_plain_fails()
    report = assert_offloads(job, pool, 1.6, oomguard.Policy(recompute=False)).report
    estimate = oomguard.estimate(job.model(), batch_size=8)

    assert [event.action for event in report.events] == ["offload"]
    assert estimate.plan(int(1.6 * WEIGHTS_MIB * MIB)).offload.slot_bytes == 2 * WEIGHTS_MIB * MIB
    assert estimate.peak > 4 * estimate.parameters
    assert report.plan.offload.gradients
    assert report.plan.offload.slot_bytes == 2 * WEIGHTS_MIB * MIB


@pytest.mark.any_version
def test_under_xla(pool):
    job = Job(deep(depth=DEPTH // 2, jit_compile=True), rows(), {"epochs": 1})
    assert assert_offloads(job, pool, 1.05).report.plan.offload.gradients


@pytest.mark.sweep
def test_slots_that_fit_stay_and_so_do_the_gradients(pool):
    offload = assert_offloads(Job(deep(), rows(), {"epochs": 1}), pool, 3.5).report.plan.offload

    assert WEIGHTS_MIB / 2 < offload.slot_bytes / MIB < 1.5 * WEIGHTS_MIB
    assert not offload.gradients


@pytest.mark.sweep
def test_with_micro_batches(pool):
    plan = assert_offloads(Job(deep(), rows(512, 2), {"epochs": 1}), pool, 3.2).report.plan

    assert plan.micro_batch_size < 512 and plan.offload.slot_bytes


@pytest.mark.any_version
def test_gradients_add_up_on_the_host(pool):
    def build():
        stack = [layers.Dense(WIDTH, "tanh", False, kernel_regularizer="l2") for _ in range(13)]
        model = keras.Sequential([keras.Input((2,)), *stack, layers.Dense(2)])
        return compiled(model, keras.optimizers.SGD(0.1), "mse", metrics=None)

    x = rows(2048, 1)()["x"][:, :2]
    job = Job(build, lambda: {"x": x, "y": x, "batch_size": len(x), "shuffle": False})
    plan = assert_offloads(job, pool, 1.1).report.plan

    assert plan.micro_batch_size < len(x) and plan.offload.gradients


@pytest.mark.any_version
def test_a_step_with_no_memory_for_a_copy_of_its_gradients_stays_guarded(pool):
    job = Job(deep(lambda: keras.optimizers.SGD(0.1)), rows(), {"epochs": 1})
    plan = assert_offloads(job, pool, 1.7).report.plan

    assert plan.guarded and plan.offload.gradients


@pytest.mark.sweep
def test_loss_scaling_and_a_sparse_table(pool):
    def build():
        inputs = keras.Input((), dtype="int32")
        x = layers.Embedding(WIDTH, WIDTH)(inputs)
        for _ in range(DEPTH // 2):
            x = x + layers.Dense(WIDTH, "tanh", use_bias=False)(x)
        optimizer = keras.mixed_precision.LossScaleOptimizer(adamw())
        return compiled(keras.Model(inputs, x), optimizer, "mse", metrics=None)

    data = rows()() | {"x": np.arange(24) % 7}
    assert_offloads(Job(build, lambda: data, {"epochs": 1}), pool, 1.0)


def test_slots_move_out_for_one_run_and_back_for_the_next(pool, tmp_path):
    job = Job(deep(depth=DEPTH // 2), rows(batches=2), {"epochs": 1})
    reference, model = job.model(), job.model()
    reference.fit(**job.arguments(epochs=4))
    expected = flat(reference.weights)
    del reference

    model.fit(**job.arguments())
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "epoch.keras"))
    with pool.leaving(WEIGHTS_MIB / 4):
        tight = oomguard.fit(model, **job.arguments(), callbacks=[checkpoint]).report
        model.save(tmp_path / "model.keras")
        model.save_weights(str(tmp_path / "model.weights.h5"))
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(tmp_path / "tf"))
    saved = flat([*model.weights, *optimizers.state_of(model.optimizer)])
    roomy = oomguard.fit(model, **job.arguments()).report
    model.fit(**job.arguments())

    assert tight.plan.offload and tight.failed_allocations == 0
    assert not roomy.plan.offload and not roomy.events
    assert distance(flat(model.weights), expected, job.initial_weights()) < 1e-3
    for name in ("model.keras", "epoch.keras"):
        loaded = keras.models.load_model(tmp_path / name)
        state = flat([*loaded.weights, *optimizers.state_of(loaded.optimizer)])
        np.testing.assert_array_equal(state, saved)


@pytest.mark.any_version
def test_a_custom_loop(pool):
    job, x = Job(deep(depth=DEPTH // 2)), rows()()["x"]

    def train(wrap):
        model = job.model()

        def train_step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x) ** 2)
            weights = model.trainable_weights
            model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

        step = wrap(model.optimizer)(train_step)
        step(x), step(x)
        return flat(model.weights), getattr(step, "report", None)

    expected, _ = train(lambda _: tf.function)
    with pool.leaving(WEIGHTS_MIB):
        weights, report = train(oomguard.step)

    assert distance(weights, expected, job.initial_weights()) < 1e-3
    assert report.plan.offload and report.failed_allocations == 0


@pytest.mark.slow
@pytest.mark.any_version
def test_an_update_goes_on_when_its_memory_is_taken(pool):
    job, ballast = Job(deep(depth=DEPTH // 2), rows(), {"epochs": 1}), []
    reference, updates = reference_for(job), itertools.count()

    def beside_a_neighbour(original, *arguments):
        if next(updates) == 1:
            ballast.extend(pool.ballast(leaving=2.5))  # An update needs about 8 MiB.
        original(*arguments)
        ballast.clear()

    with pool.leaving(1.2 * WEIGHTS_MIB), intercepted(Updater, "__call__", beside_a_neighbour):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.failed_allocations >= 1 and not run.report.plan.offload.by_rows


@pytest.mark.any_version
def test_a_host_without_room_is_not_filled(pool, tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/\n",
        "proc/self/mountinfo": "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "sys/fs/cgroup/memory.max": str(100 * MIB),
        "sys/fs/cgroup/memory.current": str(80 * MIB),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(slots, "host_memory", functools.partial(host_memory, tmp_path))
    model = Job(deep()).model()

    with pool.leaving(WEIGHTS_MIB), pytest.raises(oomguard.OutOfMemoryError) as caught:
        oomguard.fit(model, **rows()(), verbose=0)

    assert re.search(r"needs 6\d.* MiB of host memory, and only 15 MiB", str(caught.value))
    assert not optimizers.is_built(model.optimizer)


@pytest.mark.slow
@pytest.mark.any_version
def test_slots_that_move_in_an_epoch_of_one_batch_leave_steps_per_execution_working(pool):
    """Keras 2 lowers the setting for such an epoch, and a function made then keeps it at 1."""
    model = deep(keras.optimizers.Adam, depth=8, steps_per_execution=2)()
    model.fit(**rows(batches=2)(), verbose=0)
    with pool.leaving(4):
        report = oomguard.fit(model, **rows(batches=1)(), verbose=0).report
    model.fit(**rows(batches=4)(), verbose=0)

    assert report.plan.offload.slot_bytes
    assert int(model.optimizer.iterations.numpy()) == 2 + 1 + 4
