"""What `configure` promises on a GPU. The jobs import TensorFlow only after calling it."""

import logging

import pytest

import oomguard
from tests.support.machine import Machine, OnLine, error_of, taken_from

MIB = 2**20
slow = pytest.mark.slow


def wait_then_allocate():
    machine, seen = Machine(), {"lines": []}
    with machine.neighbour(0, leaving_mib=400) as neighbour:

        def leave_once_noticed(line):
            seen["lines"].append(line)
            neighbour.leave()

        logging.getLogger("oomguard").addHandler(OnLine(leave_once_noticed))
        seen["chosen"] = oomguard.configure(memory_limit="3GiB", min_free="50%", wait=600)

    import tensorflow as tf

    from oomguard._compat.tensorflow import context
    from oomguard._devices.memory import measure

    seen["initialised"] = context.allocators_exist()
    with tf.device("GPU:0"):
        seen["strings on"] = tf.strings.upper(["no GPU has this kernel"]).device
        small = tf.fill([256], 1.0)
        seen["taken at first"] = taken_from(machine.uuids[0])
        seen["too large"] = error_of(lambda: tf.fill([3100 * MIB // 4], 1.0))
        large = tf.fill([200 * MIB // 4], 1.0)
    seen["taken later"] = taken_from(machine.uuids[0])
    seen["tensors on"] = {small.device, large.device}
    return seen | {"memory": measure()}


@slow
def test_after_a_wait_growth_the_limit_and_soft_placement_are_in_force(one_gpu):
    seen = one_gpu.run(wait_then_allocate)

    assert seen["lines"][0].startswith("Waiting for GPU memory")
    assert seen["lines"][-1] == seen["chosen"].summary
    assert [(gpu.uuid, gpu.limit) for gpu in seen["chosen"].gpus] == [
        (one_gpu.uuids[0], 3072 * MIB)
    ]
    assert not seen["initialised"]
    assert seen["strings on"].endswith("CPU:0")
    assert [device[-5:] for device in seen["tensors on"]] == ["GPU:0"]
    assert seen["taken at first"] + 200 * MIB <= seen["taken later"] < 2560 * MIB
    assert seen["too large"].startswith("ResourceExhaustedError")
    assert seen["memory"].limit == seen["memory"].capacity == 3072 * MIB
    assert seen["memory"].in_use >= 200 * MIB


def train_a_wide_layer(configured):
    """Returns the GPUs chosen and the losses, or the error's text."""
    try:
        chosen = oomguard.configure() if configured else None
    except oomguard.OutOfMemoryError as error:
        return error.diagnosis.cause, str(error)

    import numpy as np

    from oomguard._compat.keras.version import keras

    def train():
        layer = keras.layers.Dense(4096, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((4096,)), layer])
        model.compile("sgd", "mse", jit_compile=False)
        ones = np.ones((2, 4096), "float32")
        history = oomguard.fit(model, ones, ones, epochs=2, verbose=0)
        return chosen, history.history["loss"], taken_from(chosen.gpus[0].uuid)

    return train() if configured else error_of(train)


@slow
def test_training_moves_to_the_freer_gpu(two_gpus):
    with two_gpus.neighbour(0, leaving_mib=300) as neighbour:
        chosen, losses, taken = two_gpus.run(train_a_wide_layer, True)
        assert neighbour.alive

    assert [gpu.uuid for gpu in chosen.gpus] == two_gpus.uuids[1:]
    assert losses[1] < losses[0]
    assert taken > 64 * MIB


@slow
def test_unconfigured_the_same_job_dies_on_the_busy_gpu(two_gpus):
    with two_gpus.neighbour(0, leaving_mib=300):
        error = two_gpus.run(train_a_wide_layer, False)

    assert "OOM when allocating" in error or "out of memory" in error.lower()


@slow
def test_two_full_gpus_end_in_a_message_that_names_their_processes(two_gpus):
    with two_gpus.neighbour(0, 412) as first, two_gpus.neighbour(1, 534) as second:
        cause, message = two_gpus.run(train_a_wide_layer, True)
        assert first.alive and second.alive

    assert cause == "gpu-busy"
    assert message.count("MiB free of") == 2
    assert message.count(" holds ") == 2
    if "not visible from here" not in message:
        assert f"pid {first.pid} " in message and f"pid {second.pid} " in message
