"""Offload across a real device boundary."""

import gc
from importlib.util import find_spec

import numpy as np
import pytest

import oomguard
from tests.support.machine import error_of
from tests.support.simulated_gpu import bytes_to_device

pytestmark = pytest.mark.slow


def resume_a_run(folder):
    oomguard.configure(memory_limit="32MiB")  # 1.6 times the weights
    import tensorflow as tf

    from oomguard._execution.offload.slots import slots_of
    from tests.execution.offload.test_training import deep, rows
    from tests.support import jobs

    class Interrupt(jobs.keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    def backup():
        return jobs.keras.callbacks.BackupAndRestore(str(folder))

    job = jobs.Job(deep(), rows(batches=2))
    with tf.device("CPU"):
        reference, initial = job.plain(), job.initial_weights()
    with pytest.raises(KeyboardInterrupt):
        job.guarded(callbacks=[backup(), Interrupt()])
    jobs.keras.backend.clear_session()
    gc.collect()
    run = job.guarded(callbacks=[backup()])
    devices = {slot.device[-5:] for slot in slots_of([run.model.optimizer])}
    del run.model
    gc.collect()
    return (
        jobs.distance(run.weights, reference.weights, initial),
        devices,
        run.report,
        error_of(job.plain),
    )


@pytest.mark.any_version
def test_a_resumed_run_keeps_its_slots_on_the_cpu(one_gpu, tmp_path):
    distance, devices, report, plain_error = one_gpu.run(resume_a_run, tmp_path / "backup")

    assert "OOM" in plain_error or "Dst tensor" in plain_error
    assert distance < 1e-3 and report.failed_allocations == 0
    assert devices == {"CPU:0"} and report.plan.offload.gradients


def scale_the_loss():
    oomguard.configure(memory_limit="32MiB")
    import tensorflow as tf

    from oomguard._execution.offload.streaming import StreamedUpdate
    from oomguard._ir.program import Space
    from oomguard._patching import intercepted
    from tests.execution.offload.test_training import adamw, deep, rows
    from tests.support import jobs

    fetched = []

    def count(call, update, gradients):
        before = bytes_to_device()
        results = call(update, gradients)
        fetched.append((bytes_to_device() - before, update.runner.moved[Space.DEVICE]))
        return results

    scaled = deep(lambda: jobs.keras.mixed_precision.LossScaleOptimizer(adamw()))
    job = jobs.Job(scaled, rows(batches=2), {"epochs": 1})
    with tf.device("CPU"):
        reference, initial = job.plain(), job.initial_weights()
    with intercepted(StreamedUpdate, "__call__", count):
        run = job.guarded()
    crossings = np.subtract(fetched[-1], run.report.plan.offload.slot_bytes) / (4 * initial.size)
    return jobs.distance(run.weights, reference.weights, initial), run.report, crossings


def test_the_host_checks_and_clips_gradients_by_a_scale_that_is_on_the_gpu(one_gpu):
    distance, report, (crossings, reported) = one_gpu.run(scale_the_loss)

    assert distance < 1e-3 and report.failed_allocations == 0
    assert 1 <= crossings < 1.5  # It would be 3, with the check and the norm on the GPU.
    assert reported == pytest.approx(crossings, rel=0.01)


def move_slots_that_exist(compiles_updates=False):
    oomguard.configure(memory_limit="96MiB")
    import tensorflow as tf

    from oomguard._execution.offload.slots import slots_of
    from tests.execution.offload.test_training import deep, rows
    from tests.support import jobs
    from tests.support.memory import MIB

    job = jobs.Job(deep(depth=8), rows(batches=2), {"epochs": 1})
    with tf.device("CPU"):
        reference, initial = job.plain(epochs=6), job.initial_weights()
    model, places = job.model(), []
    if compiles_updates:  # As beside a CUDA device. XLA itself cannot compile for this one.
        model.optimizer.jit_compile, kind = True, jobs.keras.optimizers.Optimizer
        kind._update_step_xla = tf.function(kind._update_step_xla.python_function)

    def fit(method):
        method(model, **job.arguments())
        places.append({slot.device[-5:] for slot in slots_of([model.optimizer])})

    def on_batches():
        data = job.data()
        for start in (0, 8):
            oomguard.train_on_batch(model, *(data[it][start : start + 8] for it in "xy"))

    fit(type(model).fit)
    on_batches()
    with tf.device("GPU"):
        ballast = [tf.zeros([MIB // 4]) for _ in range(64)]
    fit(oomguard.fit)
    on_batches()  # Its plan was made for slots on the GPU.
    ballast.clear()
    fit(type(model).fit)
    fit(oomguard.fit)
    return jobs.distance(jobs.flat(model.weights), reference.weights, initial), places


@pytest.mark.sweep
def test_slots_move_off_the_gpu_and_back_and_plain_keras_trains_in_between(one_gpu):
    distance, places = one_gpu.run(move_slots_that_exist)

    assert distance < 1e-3
    assert places[0] == places[3] == {"GPU:0"}
    assert "CPU:0" in places[1] and places[2] == places[1]


@pytest.mark.skipif(not find_spec("tensorflow_estimator"), reason="needs Keras 2")
def test_keras_2s_cached_updates_follow_slots_that_move(one_gpu):
    distance, places = one_gpu.run(move_slots_that_exist, True)

    assert distance < 1e-3 and "CPU:0" in places[1]
