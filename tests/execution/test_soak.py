"""Hundreds of steps, with failures injected anywhere, end on the clean run's weights."""

import random

import pytest
import tensorflow as tf

import oomguard
from tests.support.jobs import REACTIVE, Job, classifier, keras, layers, sequences

OOM = "OOM when allocating tensor with shape[8,8] and type float by allocator GPU_0_bfc"
BATCH = 64


class Faults:
    """Fails once in some steps. The seed picks the steps, the place and the micro-batch."""

    def __init__(self, seed, places, steps, count):
        chooser = random.Random(seed)
        self.due = {
            step: places[i % len(places)]
            for i, step in enumerate(chooser.sample(range(steps), count))
        }
        self._chooser, self._step, self.injected = chooser, -1, []

    def callback(self):
        def advance(batch, logs):
            self._step += 1

        return keras.callbacks.LambdaCallback(on_train_batch_begin=advance)

    def at(self, place, tensor):
        def maybe_fail(_):
            overdue = [
                step for step, due in self.due.items() if step <= self._step and due == place
            ]
            if overdue and (place == "validation" or self._chooser.random() < 0.5):
                self.injected.append(self.due.pop(overdue[0]))
                raise tf.errors.ResourceExhaustedError(None, None, OOM)

        with tf.control_dependencies([tf.py_function(maybe_fail, [tensor], [])]):
            return tf.identity(tensor)


class Faulty(layers.Layer):
    def __init__(self, faults):
        super().__init__()
        self.fail_at = faults.at

    def call(self, x, training=False):
        @tf.custom_gradient
        def through(x):
            forward = self.fail_at("forward" if training else "validation", x)
            return forward, lambda upstream: self.fail_at("backward", upstream)

        return through(x)

    def compute_output_shape(self, shape):
        return shape


def job_with(faults, optimizer=keras.optimizers.Adam):
    x, y = sequences(BATCH * 20 - 7)
    x = x[:, :2]

    def build():
        return classifier(optimizer(0.003), middle=lambda x: Faulty(faults)(layers.Dense(4)(x)))

    data = {
        "x": x,
        "y": y,
        "batch_size": BATCH,
        "shuffle": False,
        "validation_data": (x[:BATCH], y[:BATCH]),
    }
    return Job(build, lambda: data | {"callbacks": [faults.callback()]}, {"epochs": 12})


@pytest.mark.slow
@pytest.mark.any_version
def test_failures_anywhere_but_the_update_leave_no_trace():
    seed = 0
    faults = Faults(seed, ["forward", "backward", "validation"], steps=190, count=6)
    clean = job_with(Faults(seed, [], 0, 0))
    run = job_with(faults).guarded(REACTIVE)

    assert sorted(faults.injected) == sorted(["forward", "backward", "validation"] * 2)
    assert run.report.failed_allocations == 6
    clean.assert_same(run, clean.plain())
    assert run.iterations == 240


@pytest.mark.parametrize("places", [["update"], ["forward", "update"]], ids=["whole", "split"])
def test_a_failure_in_the_update_is_reported(places):
    faults = Faults(0, places, steps=1, count=0)
    faults.due = {10 * (i + 1): place for i, place in enumerate(places)}

    class Optimizer(keras.optimizers.SGD):
        def update_step(self, gradient, *rest):
            super().update_step(faults.at("update", gradient), *rest)

    with pytest.raises(oomguard.OutOfMemoryError) as caught:
        job_with(faults, Optimizer).guarded(REACTIVE)

    assert faults.injected == places
    assert not caught.value.weights_intact
