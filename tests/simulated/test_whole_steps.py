"""Convolutional and transformer steps whose activations are all on the GPU."""

import itertools

import numpy as np
import pytest

import oomguard
from tests.support.machine import error_of
from tests.support.simulated_gpu import SimulatedMachine, traffic

pytestmark = pytest.mark.slow

LIMIT_MIB = 256


def convnet_job():
    from tests.support import jobs

    def build():
        x = inputs = jobs.keras.Input((64, 64, 8))
        for _ in range(12):
            # A full convolution's CPU kernel would take 30 MiB of scratch space from the GPU.
            x = jobs.layers.DepthwiseConv2D(3, padding="same", use_bias=False)(x)
            x = jobs.layers.Activation("tanh")(jobs.layers.BatchNormalization()(x))
        outputs = jobs.layers.Dense(3, "softmax")(jobs.layers.GlobalAveragePooling2D()(x))
        return jobs.compiled(jobs.keras.Model(inputs, outputs))

    x = np.random.default_rng(0).normal(size=(16, 64, 64, 8)).astype("float32")
    data = {"x": x, "y": np.arange(16) % 3, "batch_size": 16, "epochs": 1, "shuffle": False}
    return jobs.Job(build, lambda: data)


def transformer_job():
    from tests.support import jobs

    def build():
        inputs = jobs.keras.Input((128, 4))
        x = jobs.layers.Dense(16)(inputs)
        x = jobs.layers.LayerNormalization()(x + jobs.layers.MultiHeadAttention(4, 4)(x, x))
        # Accuracy works on int32, which the simulated GPU does on the host.
        return jobs.compiled(jobs.keras.Model(inputs, jobs.classify(x)), metrics=None)

    x = np.random.default_rng(0).normal(size=(5 * 32, 128, 4)).astype("float32")
    data = {"x": x, "y": np.arange(len(x)) % 3, "batch_size": 32, "epochs": 1, "shuffle": False}
    return jobs.Job(build, lambda: data)


def run_in(mib, action):
    from oomguard._devices.memory import measure
    from tests.support.memory import MIB, fill

    ballast = fill(lambda: measure().available, int(mib * MIB))
    try:
        return action()
    finally:
        ballast.clear()


def traffic_per_step(fit):
    """Returns the run, and its copies to the host and NVML queries in each of its later steps."""
    from tests.support.jobs import keras

    counts = []

    def count(batch, logs):
        counts.append(traffic())

    run = fit(callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=count)])
    return run, {tuple(np.subtract(b, a).tolist()) for a, b in itertools.pairwise(counts[2:])}


def train_both():
    oomguard.configure(memory_limit=f"{LIMIT_MIB}MiB", allow_growth=False)
    found, job = {}, transformer_job()
    reference, found["plain"] = traffic_per_step(job.plain)
    _, found["fits"] = traffic_per_step(job.guarded)
    for mib in (14, 5):
        run, counts = run_in(mib, lambda: traffic_per_step(job.guarded))
        found[mib] = job.distance(run, reference), run.report, run.history["pieces"][0], counts
    found["plain transformer"] = run_in(14, lambda: error_of(job.plain))

    from tests.support.jobs import KERAS3

    # Keras 2's fused BatchNorm keeps fewer tensors, so less memory sends some to the host.
    job, mib = convnet_job(), 15 if KERAS3 else 12
    reference, run = job.plain(), run_in(mib, job.guarded)
    found["convnet"] = job.distance(run, reference), run.report
    found["plain convnet"] = run_in(mib, lambda: error_of(job.plain))

    from tests.execution.microbatch.test_coupled_losses import ROOMY, deep_job

    job = deep_job()
    reference, run = job.plain(), run_in(8, lambda: job.guarded(ROOMY))
    found["contrastive"] = job.distance(run, reference), run.report
    found["plain contrastive"] = run_in(8, lambda: error_of(job.plain))
    return found


@pytest.mark.any_version
def test_steps_that_live_on_the_gpu(tmp_path):
    """One test, since the cases share a process."""
    found = SimulatedMachine(tmp_path, 12288).run(train_both)

    for job in ("transformer", "convnet", "contrastive"):
        assert "OOM when allocating" in found[f"plain {job}"]
        assert "device:GPU:0 by allocator" in found[f"plain {job}"]

    assert found["fits"] == found["plain"]
    (_, _, few, few_counts), (_, _, many, many_counts) = found[14], found[5]
    assert 1 < few < many / 2 and few_counts == many_counts

    for distance, report, *_ in (found[14], found[5], found["convnet"], found["contrastive"]):
        assert distance < 1e-3 and report.exact and report.failed_allocations == 0
    assert found["convnet"][1].plan.recompute.host_bytes > 0
    assert found["contrastive"][1].plan.two_pass
