"""What an offloaded update must not lose: odd values, a callback's writes, or half of itself."""

import os
import signal

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._compat.keras import optimizers
from oomguard._execution.offload.slots import is_on_host, slots_of
from oomguard._patching import intercepted
from oomguard._runtime import run as runner
from tests.execution.offload.test_training import WEIGHTS_MIB, WIDTH, assert_offloads, deep, rows
from tests.support.jobs import Job, compiled, flat, keras, layers

JOB = Job(deep(depth=10), rows(batches=2))


@pytest.mark.any_version
def test_a_weight_of_minus_infinity_stays_that(pool):
    class Causal(layers.Layer):
        def build(self, _):
            start = np.where(np.tri(WIDTH), 0, -np.inf).astype("float32")
            self.scores = self.add_weight(
                name="scores",
                shape=start.shape,
                initializer=lambda *_, **__: start,
                constraint=lambda it: tf.minimum(it, 5.0),
            )

        def call(self, x):
            return x @ tf.nn.softmax(self.scores)

    def build():
        return compiled(keras.Sequential([JOB.build(), Causal()]), "adam", "mse", metrics=None)

    job = Job(build, rows(batches=2))
    expected = job.plain().weights
    with pool.leaving(1.2 * WEIGHTS_MIB):
        run = job.guarded()

    assert run.report.plan.offload and np.isneginf(expected).any()
    np.testing.assert_allclose(run.weights, expected, atol=1e-5)


class ResetSlots(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        slots = slots_of([self.model.optimizer])
        places = [is_on_host(slot, "CPU") for slot in slots]
        for slot in slots:
            slot.assign(np.zeros(slot.shape, "float32"))
            slot.assign_add(np.full(slot.shape, 1e-6, "float32"))
        assert [is_on_host(slot, "CPU") for slot in slots] == places


def test_slots_that_a_callback_writes_stay_on_the_host(pool):
    job = Job(JOB.build, JOB.data, {"callbacks": [ResetSlots()]})
    assert_offloads(job, pool, 1.0)


@pytest.mark.any_version
def test_ctrl_c_waits_for_the_end_of_the_update(pool):
    reference, model, calls = JOB.model(), JOB.model(), []
    reference.fit(**JOB.arguments(epochs=1, steps_per_epoch=1))
    expected = flat([*reference.weights, *optimizers.state_of(reference.optimizer)])
    del reference

    first = flat(model.weights[:1])

    def has_moved():
        return not np.array_equal(flat(model.weights[:1]), first)

    def interrupt(run, *arguments):
        if not calls and has_moved():  # Only the first weight has, so far.
            calls.append(None)
            os.kill(os.getpid(), signal.SIGINT)
        return run(*arguments)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            pool.leaving(WEIGHTS_MIB / 2),
            intercepted(runner, "call_flat", interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            oomguard.fit(model, **JOB.arguments())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)

    found = flat([*model.weights, *optimizers.state_of(model.optimizer)])
    assert calls
    np.testing.assert_allclose(found, expected, atol=1e-6)
