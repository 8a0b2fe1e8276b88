"""Under XLA, a close call is decided by the compiler's own buffer assignment."""

import pytest
import tensorflow as tf

import oomguard
from oomguard._execution import costs
from oomguard._execution.monitor import Monitor
from oomguard._footprint.peak import compiled_peak
from oomguard._memory.allocator import pool_for_xla
from tests.support.jobs import (
    BATCH,
    Job,
    classifier,
    codes,
    hidden,
    keras,
    layers,
    only_keras3,
    sequences,
)
from tests.support.memory import MIB, take
from tests.support.networks import plain_run_and_peak


def build(_input_shape=None):
    def middle(x):
        return hidden(layers.Dense(8)(hidden(x)))

    return classifier(keras.optimizers.Adam(0.01), middle=middle, jit_compile=True)


def two_batches():
    x, y = sequences(2 * BATCH)
    return {"x": x, "y": y, "batch_size": BATCH, "shuffle": False}


JOB = Job(build, two_batches)


@pytest.fixture(scope="module")
def reference_and_mib(pool):
    return plain_run_and_peak(pool, JOB)


@pytest.fixture
def questions(monkeypatch):
    """The batch size of each compilation that was made only to learn a size."""
    asked = []

    def counted(function, shapes, device):
        asked.append(shapes[0][0])
        return compiled_peak(function, shapes, device)

    monkeypatch.setattr(costs, "compiled_peak", counted)
    return asked


def test_the_estimate_of_a_builder_is_what_plain_keras_takes(reference_and_mib):
    footprint = oomguard.estimate(build, *sequences(1), batch_size=BATCH)

    assert footprint.peak / MIB == pytest.approx(reference_and_mib[1], rel=0.04)
    assert min(footprint.at_peak.values()) >= 0
    assert footprint.max_batch_size(footprint.peak) == BATCH


@pytest.mark.slow
@pytest.mark.parametrize(
    ("share", "events", "asked"),
    [
        pytest.param(5, [], 0, id="plenty"),
        # Under TensorFlow 2.15's XLA, this step takes more memory without its update than with it.
        pytest.param(1.04, [], 1, id="less-than-the-headroom", marks=only_keras3),
        pytest.param(0.9, ["planned-split"], 1, id="just-too-little"),
        pytest.param(0.25, ["planned-split"], 1, id="far-too-little"),
    ],
)
def test_xla_is_asked_once_and_only_if_it_is_close(
    pool, reference_and_mib, questions, share, events, asked
):
    reference, needed = reference_and_mib
    with pool.leaving(needed * share, for_data=1 if share > 2 else 0):
        run = JOB.guarded()

    # Micro-batches may grow later, if they measure less than XLA gave for the step.
    assert [it for it in codes(run.report.events) if it not in ("not-configured", "grow")] == events
    assert (len(questions), run.report.failed_allocations) == (asked, 0)
    JOB.assert_same(run, reference)


def test_a_step_that_writes_many_variables_leaves_memory_beside_its_block():
    metrics, statistics = [4] * 6, [256] * 40

    assert [pool_for_xla(50 * MIB, it) // MIB for it in (metrics, statistics)] == [50, 100]
    assert pool_for_xla(1000 * MIB, statistics) == 1128 * MIB


def test_a_function_that_xla_cannot_size_has_no_answer():
    function = tf.function(tf.range).get_concrete_function(tf.TensorSpec([], tf.int32))

    assert compiled_peak(function, [()], "CPU:0") is None


def test_asking_xla_leaves_seeded_random_numbers_as_they_were():
    function = tf.function(tf.sin).get_concrete_function(tf.TensorSpec([None]))
    tf.random.set_seed(0)
    expected = float(tf.random.normal([]))
    tf.random.set_seed(0)

    assert compiled_peak(function, [(256,)], "CPU:0") == 2 * 1024
    assert float(tf.random.normal([])) == expected


def test_the_peak_of_a_first_run_stands_only_until_a_second(pool):
    monitor = Monitor(report := oomguard.Report())

    def run(mib, is_first):
        take(mib * MIB)
        monitor.note_xla_run("CPU:0", "train", 100, is_first=is_first)
        monitor.read("CPU:0")
        return (report.peak - before) // MIB

    with pool.in_one_block():
        before = monitor.read("CPU:0").in_use

        assert [run(64, is_first=True), run(16, is_first=False)] == [64, 16]
