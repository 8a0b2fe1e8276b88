"""Training that needs GPUs of chosen sizes, which a physical runner cannot offer."""

import numpy as np
import pytest

import oomguard
from tests.support.machine import error_of
from tests.support.simulated_gpu import SimulatedMachine

pytestmark = pytest.mark.slow

# A replica's hidden layer takes 80 MiB.
WIDTH, REPLICA_BATCH = 4096, 5120


def mirror_on_unequal_gpus():
    oomguard.configure(gpus=[0, 1], memory_limit="1%")
    import tensorflow as tf

    from tests.support import jobs

    def build():
        stack = [jobs.layers.Dense(WIDTH, "tanh"), jobs.layers.Dense(2)]
        model = jobs.keras.Sequential([jobs.keras.Input((2,)), *stack])
        return jobs.compiled(model, jobs.keras.optimizers.SGD(0.01), "mse", metrics=None)

    def mirrored():
        with strategy.scope():
            return build()

    x = np.random.default_rng(0).normal(size=(2 * REPLICA_BATCH, 2)).astype("float32")
    data = {"x": x, "y": x, "batch_size": len(x), "shuffle": False}
    # The simulated GPUs have no NCCL.
    strategy = tf.distribute.MirroredStrategy(None, tf.distribute.ReductionToOneDevice("CPU:0"))
    job = jobs.Job(mirrored, lambda: data)
    with tf.device("CPU"):
        reference = jobs.Job(build, lambda: data).plain()
    run = job.guarded(jobs.REACTIVE)
    return job.distance(run, reference), run.report, error_of(job.plain)


def test_only_the_replica_on_the_smaller_card_splits(tmp_path):
    machine = SimulatedMachine(tmp_path, 6400, 64000)
    distance, report, plain_error = machine.run(mirror_on_unequal_gpus)

    assert "OOM when allocating" in plain_error
    assert distance < 1e-3
    assert report.failed_allocations >= 1
    assert {event.message.split(":")[0] for event in report.events} == {"GPU 0"}


def train_a_model_larger_than_the_card():
    oomguard.configure(memory_limit="48MiB")
    from tests.support import jobs

    def build(shape):
        layer = jobs.layers.Dense(WIDTH, kernel_initializer="zeros")
        model = jobs.keras.Sequential([jobs.keras.Input(shape), layer])
        return jobs.compiled(model, jobs.keras.optimizers.SGD(0.01), "mse", metrics=None)

    ones = np.ones((2, WIDTH), "float32")
    refusal = error_of(lambda: oomguard.fit(build, ones, ones, verbose=0))
    policy = oomguard.Policy(cpu_fallback=True)
    history = oomguard.fit(build, ones, ones, epochs=2, verbose=0, policy=policy)
    predictions = oomguard.predict(history.model, ones, verbose=0)
    plain_error = error_of(lambda: build((WIDTH,)))
    return plain_error, refusal, history.history["loss"], history.report, predictions


def test_a_model_that_fits_only_in_host_memory_trains_there_if_allowed(one_gpu):
    plain_error, refusal, losses, report, predictions = one_gpu.run(
        train_a_model_larger_than_the_card
    )

    assert "OOM when allocating" in plain_error
    assert "cpu_fallback=True" in refusal
    assert losses[1] < losses[0]
    assert predictions.min() > 0
    assert [event.action for event in report.events] == ["cpu"]
    assert report.failed_allocations == 0
