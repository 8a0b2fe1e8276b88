"""Plans for batches of many lengths, from estimates that are wrong."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._footprint.peak import StepMemory
from oomguard._planning.calibration import Calibration
from tests.support.jobs import TIGHT_MIB, Job, classifier, codes, compiled, hidden, keras, layers
from tests.support.memory import take

SAMPLES = 16
FREE_MIB = 64


def underestimated(inputs):
    """Takes 128 KiB for each position of a batch, several times what the graph shows."""

    def use_memory(x):
        take(x.shape.num_elements() * 2048)
        return 1.0

    def opaque(x):
        return x * tf.reshape(tf.py_function(use_memory, [x], x.dtype), [])

    return hidden(layers.Lambda(opaque, output_shape=lambda shape: shape)(inputs))


def overestimated(inputs):
    """Has a branch that would take 256 KiB for each position of a batch, and never runs."""

    def branching(x):
        def wasteful():
            return tf.reduce_max(tf.tile(x[None], [1024, 1, 1, 1]), axis=0)

        return tf.cond(tf.reduce_max(x) > 100, wasteful, lambda: x)

    return hidden(layers.Lambda(branching, output_shape=lambda shape: shape)(inputs))


def job_of(middle, lengths, **options):
    def data():
        x = tf.constant(np.random.default_rng(0).normal(size=(SAMPLES, max(lengths), 4)), "float32")
        y = tf.range(SAMPLES) % 3
        batches = tf.data.Dataset.from_tensor_slices(lengths).map(lambda n: (x[:, :n], y))
        return {"x": batches, "epochs": 1, "shuffle": False}

    return Job(lambda: classifier(middle=middle, **options), data)


@pytest.mark.slow
@pytest.mark.any_version
def test_what_short_batches_took_saves_a_long_one_from_failing(pool, monkeypatch):
    def a_quarter(memory, *arguments, estimate=StepMemory.peak_and_pool):
        return [size // 4 for size in estimate(memory, *arguments)]

    monkeypatch.setattr(StepMemory, "peak_and_pool", a_quarter)
    job = job_of(lambda x: hidden(layers.Dense(1024, "tanh")(x)), [120, 128, 128, 640])
    reference = job.plain()
    with pool.leaving(FREE_MIB, for_data=2):
        with pytest.raises(tf.errors.OpError, match="OOM when allocating"):
            job.plain()
        run = job.guarded()

    assert run.report.failed_allocations == 0
    assert [(event.action, event.step) for event in run.report.events] == [("plan", 3)]
    job.assert_same(run, reference)


def test_a_split_that_proves_needless_is_given_up(pool):
    with pool.leaving(FREE_MIB, for_data=2):
        report = job_of(overestimated, [400] * 4).guarded().report

    assert [(event.action, event.step) for event in report.events] == [("plan", 0), ("grow", 2)]
    assert report.plan.micro_batch_size == SAMPLES


@pytest.mark.parametrize(("measured_share", "actions"), [(0.8, ["plan"]), (0.4, ["plan", "grow"])])
@pytest.mark.any_version
def test_xla_compiles_larger_micro_batches_only_if_they_are_far_fewer(
    pool, monkeypatch, measured_share, actions
):
    monkeypatch.setattr(Calibration, "compiled", lambda *_: None)
    monkeypatch.setattr(
        Calibration, "learn", lambda it, *_: setattr(it, "correction", measured_share)
    )
    job = job_of(lambda x: hidden(layers.Dense(1024, "tanh")(x)), [512] * 3, jit_compile=True)
    with pool.leaving(32, for_data=2):
        report = job.guarded().report

    # The correction is made up, so the larger micro-batches may really fail.
    assert [event.action for event in report.events if event.action != "split"] == actions


@pytest.mark.any_version
def test_a_batch_is_split_even_if_its_smallest_micro_batch_takes_over_half_of_the_budget(pool):
    def recurrent(inputs):
        """XLA keeps 25 MiB of its weights at any batch size."""
        states = layers.SimpleRNN(128, return_sequences=True)(inputs)
        return hidden(layers.Dense(2048, "tanh")(states))

    with pool.leaving(80, for_data=2):
        job = job_of(recurrent, [400], jit_compile=True)
        report = job.guarded(oomguard.Policy(recompute=False, offload=False)).report

    assert [event.action for event in report.events] == ["plan"]


def test_corrections_from_many_lengths_do_not_multiply(pool):
    lengths = list(range(100, 260, 16))
    with pool.leaving(FREE_MIB, for_data=2):
        report = job_of(underestimated, [*lengths, *lengths, 280]).guarded().report

    assert report.events == []


def test_lengths_far_from_the_limit_are_not_sized_one_by_one(pool, monkeypatch):
    sized, peak = [], StepMemory.peak_and_pool

    def counted(memory, shapes, samples):
        sized.append(shapes)
        return peak(memory, shapes, samples)

    monkeypatch.setattr(StepMemory, "peak_and_pool", counted)
    job_of(hidden, list(range(1, 101))).guarded()

    assert 1 <= len(sized) <= 10


@pytest.mark.slow
def test_an_estimate_that_fails_is_said_once_and_a_real_failure_decides(pool, monkeypatch):
    monkeypatch.setattr(StepMemory, "peak_and_pool", lambda *_: {}["unknown op"])
    job = Job()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded()

    assert codes(run.report.events) == ["no-estimate", "split-after-oom"]
    job.assert_same(run, job.plain())


class Bags(keras.Model):
    """Takes a ragged or a sparse batch, whose first tensor has a row for each value."""

    def __init__(self):
        super().__init__()
        self.wide, self.head = layers.Dense(1024, "tanh"), layers.Dense(3, "softmax")

    def call(self, x):
        dense = x.to_tensor() if isinstance(x, tf.RaggedTensor) else tf.sparse.to_dense(x)
        return self.head(self.wide(tf.ensure_shape(dense, [None, 12])))


@pytest.mark.parametrize("packed", [tf.RaggedTensor.from_tensor, tf.sparse.from_dense])
def test_a_ragged_or_sparse_batch_is_sized_by_its_samples(pool, packed):
    batch = packed(tf.ones([4096, 12])), tf.zeros([4096], tf.int32)
    with pool.leaving(28, for_data=2):  # The hidden layer and its gradient take 32 MiB.
        history = oomguard.fit(compiled(Bags()), tf.data.Dataset.from_tensors(batch), verbose=0)

    assert (history.history["pieces"], history.report.failed_allocations) == ([2], 0)
