"""Offload under a strategy: on logical CPUs, on simulated GPUs, and over two workers."""

import gc
import re
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest

import oomguard
from tests.support import memory
from tests.support.cluster import on_two_workers
from tests.support.isolation import isolated
from tests.support.machine import error_of
from tests.support.simulated_gpu import SimulatedMachine

pytestmark = pytest.mark.slow

WIDTH, DEPTH, WORDS = 512, 7, 512
WEIGHTS_MIB = 8
ONE_WIDE_LAYER = {"depth": 1, "width": 7 * WIDTH}
OUT_OF_MEMORY = re.compile("ResourceExhaustedError|Dst tensor is not initialized")

needs_a_limit_each = pytest.mark.skipif(
    bool(find_spec("tensorflow_estimator")),
    reason="on TensorFlow 2.15, each simulated GPU has the first one's limit",
)


def train(strategy, guarded, limit=nullcontext, depth=DEPTH, width=WIDTH, **settings):
    """Makes three steps with a table and dense layers. Returns each replica's state, and more."""
    import tensorflow as tf

    from oomguard._compat.keras import optimizers
    from tests.support.jobs import flat, keras, layers

    gc.collect()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        ids = keras.Input((), dtype="int32")
        x = layers.Embedding(WORDS, WIDTH)(ids)
        for _ in range(depth):
            x = x + layers.Dense(width, "tanh")(x)[:, :WIDTH]
        model, optimizer = keras.Model(ids, x), keras.optimizers.Adam(epsilon=1e-5, **settings)

    # Logical CPUs share one buffer until a write, where each GPU has its own from the start.
    for copy in (copy for weight in model.weights for copy in optimizers.raw(weight).values):
        copy.assign(copy + 0)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(ids) - 0.1) ** 2) / 64
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.weights), model.weights, strict=True)
        )

    def copies(variables):
        listed = (optimizers.raw(it).values for it in variables if len(it.shape))
        return np.array([flat(of_one_replica) for of_one_replica in zip(*listed, strict=True)])

    run = tf.function(lambda batch: strategy.run(step, (batch,)))
    run, initial = oomguard.step(optimizer)(step) if guarded else run, copies(model.weights)
    with limit():
        if not guarded:  # Within the function, each slot in turn would wait for the allocator.
            with strategy.scope():
                optimizer.build(model.weights)
        for first in range(3):
            # Each replica has samples of its own, and some words in common with the others.
            run(
                strategy.experimental_distribute_values_from_function(
                    lambda it, first=first: tf.range(8) * (it.replica_id_in_sync_group + 1) + first
                )
            )
    change = copies(model.weights) - initial
    return change, copies(optimizers.state_of(optimizer)), getattr(run, "report", None)


def assert_same(run, reference):
    for found, expected in zip(run[:2], reference[:2], strict=True):
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < 1e-3
    assert run[2].exact and not run[2].failed_allocations


def on_logical_cpus():
    from tests.execution.replicas.test_mirrored import two_cpus

    pool, strategy = two_cpus()
    settings = {"global_clipnorm": 0.05, "use_ema": True, "amsgrad": True}

    def limit():
        return pool.leaving(2 * WEIGHTS_MIB)

    failure = error_of(lambda: train(strategy, False, limit, **settings))
    return train(strategy, False, **settings), train(strategy, True, limit, **settings), failure


def test_mirrored_replicas_that_share_a_pool():
    reference, run, failure = isolated(on_logical_cpus, env=memory.CAPPED_CPU)

    assert OUT_OF_MEMORY.search(failure)
    assert_same(run, reference)
    assert run[2].plan.offload.slot_bytes


def on_gpus(mib, guarded, shape):
    import tensorflow as tf

    for gpu, limit in zip(tf.config.list_physical_devices("GPU"), mib, strict=True):
        limits = [tf.config.LogicalDeviceConfiguration(memory_limit=limit)]
        tf.config.set_logical_device_configuration(gpu, limits)
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
    if guarded is None:
        return error_of(lambda: train(strategy, False, **shape))
    return train(strategy, guarded, **shape)


@pytest.mark.parametrize(
    ("mib", "shape"),
    [
        ((16, 16), {}),
        pytest.param((200, 22), ONE_WIDE_LAYER, marks=needs_a_limit_each),
        # Half of its slots would fit there, beside the weights.
        pytest.param((28, 200), ONE_WIDE_LAYER, marks=pytest.mark.any_version),
    ],
    ids=["both are short", "the second updates by rows", "the first updates by rows"],
)
def test_mirrored_gpus(mib, shape, tmp_path):
    env = SimulatedMachine(tmp_path, 1024, 1024).env

    failure = isolated(on_gpus, mib, None, shape, env=env)
    run = isolated(on_gpus, mib, True, shape, env=env)

    assert OUT_OF_MEMORY.search(failure)
    assert_same(run, isolated(on_gpus, (200, 200), False, shape, env=env))
    assert "offload" in [event.action for event in run[2].events]


def worker(index):
    import tensorflow as tf

    strategy, pool = tf.distribute.MultiWorkerMirroredStrategy(), memory.Pool()

    def limit():
        return pool.leaving(WEIGHTS_MIB) if index else nullcontext()

    return train(strategy, False), train(strategy, True, limit), train(strategy, True)


def alone():
    import tensorflow as tf

    pool, strategy = memory.Pool(), tf.distribute.MirroredStrategy(["CPU:0"])
    return error_of(lambda: train(strategy, False, lambda: pool.leaving(WEIGHTS_MIB)))


def test_one_of_two_workers_offloads():
    failure = isolated(alone, env=memory.CAPPED_CPU)  # In the cluster this would hang the other.
    spared, short = on_two_workers(worker)

    assert OUT_OF_MEMORY.search(failure)
    for reference, run, later in (spared, short):
        assert_same(run, reference)
        assert_same(later, reference)
    assert short[1][2].plan.offload.gradients and not spared[1][2].plan.offload
