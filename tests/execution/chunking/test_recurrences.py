"""Loops over time in segments: against the whole step, and under a cap."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._execution.executor import Executor
from oomguard._passes.recurrences import find_recurrences
from oomguard._planning.plan import Limits, Plan
from tests.support.jobs import Job, codes, compiled, keras, layers
from tests.support.partitioned import assert_same_effects, traced

STEPS, WORDS, UNITS = 37, 11, 8


def segmented(model, *data, size=None, xla=False):
    """Checks a step with its recurrences in segments, and returns how many it has of those."""
    traces, batch = traced(model, data, xla)
    executor, size = Executor(traces), size or batch.size
    base = Plan(size, partitioned=size < batch.size)
    # No tensor is over this limit, but what a layer keeps of all its steps is.
    limit = 4 * size * STEPS * 2 * UNITS
    chunking = executor.rewrites.chunkings(base, batch).within(Limits(limit, 2**30, limit))
    if chunking is None:
        return 0
    plan = replace(base, chunking=chunking)
    recomputation, inputs = executor.rewrites.recomputation(plan, batch)
    plan = replace(plan, recompute=recomputation.scheduler(inputs).cheapest(2**30))

    assert all(stage.compiled == xla for stage in plan.recompute.stages)

    def run():
        with executor.rewrites.recomputing(plan, batch):
            return executor.compute(plan, batch)

    assert_same_effects(traces, batch, run)
    return sum(part.axis is None and part.count > 1 for part in chunking.parts)


class Leaky(layers.Layer):
    """A cell of the user's own, with a nested state."""

    state_size, output_size = (UNITS, 1), UNITS

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(UNITS)

    def build(self, shape):
        self.dense.build((None, shape[-1] + UNITS))

    def call(self, x, states):
        new = tf.tanh(self.dense(tf.concat([x, states[0]], -1))) * tf.sigmoid(states[1])
        return new, [0.5 * (new + states[0]), states[1] + tf.reduce_mean(new, -1, keepdims=True)]


class Scan(layers.Layer):
    def call(self, x):
        def step(state, item):
            return tf.sin(tf.tanh(state) * tf.cos(item) + item)

        return tf.scan(step, tf.transpose(x, [1, 0, 2]))[-1]


LAYERS = {
    "lstm": (1, lambda: [layers.LSTM(UNITS)]),
    "gru with dropout": (1, lambda: [layers.GRU(UNITS, dropout=0.25 * hasattr(keras, "ops"))]),
    "stacked": (2, lambda: [layers.GRU(UNITS, return_sequences=True), layers.LSTM(UNITS)]),
    "bidirectional": (2, lambda: [layers.Bidirectional(layers.LSTM(UNITS))]),
    "own cell": (1, lambda: [layers.RNN(Leaky())]),
}


def tagger(stack, mask_zero=False):
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(WORDS, UNITS, mask_zero=mask_zero)
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), embedding, *stack, layers.Dense(1)]
    )
    return compiled(model, loss="mse", metrics=None)


def texts():
    random = np.random.default_rng(0)
    ids = random.integers(1, WORDS, (4, STEPS), "int32")
    ids[np.arange(STEPS) >= np.array([[STEPS], [20], [3], [32]])] = 0
    return ids, random.normal(size=(4, 1)).astype("float32")


@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
@pytest.mark.parametrize("name", LAYERS)
def test_segments_give_the_whole_steps_gradients(name, masked):
    count, stack = LAYERS[name]

    assert segmented(tagger(stack(), masked), *texts()) == count


class Looping(layers.Layer):
    """A loop of the user's own, which may look back at what it has written."""

    def __init__(self, looks_back, most=None):
        super().__init__()
        self.looks_back, self.most = looks_back, most

    def call(self, x):
        def step(time, state, history):
            history = history.write(time, state)
            earlier = history.read(tf.maximum(time - 2, 0)) if self.looks_back else state
            return time + 1, tf.sin(tf.tanh(state) * tf.cos(earlier) + x[:, time]), history

        history = tf.TensorArray(x.dtype, tf.shape(x)[1], clear_after_read=False)
        start = 0, x[:, 0], history
        _, last, history = tf.while_loop(
            lambda time, *_: time < tf.shape(x)[1], step, start, maximum_iterations=self.most
        )
        return last + tf.reduce_mean(history.stack(), 0)


def test_a_loop_that_reads_its_own_history_stays_whole():
    assert segmented(tagger([Looping(looks_back=True)]), *texts()) == 0


@pytest.mark.parametrize("most", [None, 30, 2**31 - 1])
def test_a_loop_with_a_limit_on_its_iterations(most):
    assert segmented(tagger([Looping(looks_back=False, most=most)]), *texts()) == 1


def test_a_scan():
    assert segmented(tagger([Scan()]), *texts()) == 1


def test_within_micro_batches():
    assert segmented(tagger(LAYERS["lstm"][1](), True), *texts(), size=2) == 1


@pytest.mark.parametrize(
    "name", [it if it == "stacked" else pytest.param(it, marks=pytest.mark.sweep) for it in LAYERS]
)
def test_xla_compiles_every_stage(name):
    count, stack = LAYERS[name]

    assert segmented(tagger(stack(), True), *texts(), xla=True) == count


def test_a_loop_that_draws_its_own_numbers_stays_whole():
    class Noisy(Leaky):
        def call(self, x, states):
            return super().call(x + tf.random.normal(tf.shape(x)), states)

    assert segmented(tagger([layers.RNN(Noisy())]), *texts()) == 0


class Shrinking(keras.Sequential):
    """Halves its weights in each step, after its gradients or else ahead of them."""

    is_early = False

    def train_step(self, data):
        def shrink():
            for weight in self.trainable_weights:
                weight.assign(weight / 2)

        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self(data[0]) ** 2)
        if self.is_early:
            shrink()
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        if not self.is_early:
            shrink()
        return {"own": loss}


@pytest.mark.parametrize(("is_early", "count"), [(False, 1), (True, 0)])
def test_a_loop_runs_again_only_while_its_weights_are_unchanged(is_early, count):
    model = job_for(lambda: layers.SimpleRNN(UNITS), (4, STEPS, 2), kind=Shrinking).model()
    model.is_early = is_early
    traces, _ = traced(model, (np.zeros((4, STEPS, 2), "float32"), np.zeros(4)))

    assert len(find_recurrences(traces.whole.program)) == count


@pytest.mark.slow
@pytest.mark.any_version
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_step_that_goes_on_after_its_update_trains_in_segments(xla, pool):
    job_with = partial(job_for, lambda: layers.LSTM(64), (16, 2001, 2), kind=Shrinking)
    job = job_with(jit_compile=xla)
    reference = job.plain()
    with pool.leaving(12, for_data=2):
        job_with().assert_plain_fails()  # XLA can abort.
    with pool.leaving(12, for_data=2):
        run = job.guarded(oomguard.Policy(min_batch_size=16))

    job.assert_same(run, reference, 1e-5)
    assert "segments of its 2001 steps" in run.report.events[0].message


def job_for(layer, shape, kind=keras.Sequential, **options):
    def build():
        stack = [keras.Input((None, *shape[2:])), layer(), layers.Flatten(), layers.Dense(1)]
        return compiled(kind(stack), loss="mse", metrics=None, **options)

    random = np.random.default_rng(0)
    data = {"x": random.normal(size=shape).astype("float32"), "y": random.normal(size=shape[0])}
    return Job(build, lambda: data, {"batch_size": shape[0], "shuffle": False})


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("layer", "shape", "mib"),
    [
        (lambda: layers.LSTM(64), (16, 2001, 2), 12),
        pytest.param(
            lambda: layers.ConvLSTM2D(16, 3, padding="same"),
            (1, 192, 40, 40, 1),
            64,
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["lstm", "convlstm"],
)
def test_a_long_sequence_trains_whole_in_segments(layer, shape, mib, xla, pool):
    job = job_for(layer, shape, jit_compile=xla)
    reference = job.plain()
    with pool.leaving(mib, for_data=2):
        replace(job, build=job_for(layer, shape).build).assert_plain_fails()  # XLA can abort.
    with pool.leaving(mib, for_data=2):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.exact and not run.report.failed_allocations
    assert codes(run.report.events) == ["planned-chunk"]
    assert "running it whole" in run.report.events[0].message
    assert f"segments of its {shape[1]} steps" in run.report.events[0].message
