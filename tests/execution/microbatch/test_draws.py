"""Micro-batches draw the whole batch's random numbers."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._execution.batch import Batch
from oomguard._execution.microbatch.splitter import Splitter
from oomguard._execution.step import Step
from oomguard._execution.traces import traces_for
from tests.support.jobs import TIGHT_MIB, Job, classifier, codes, hidden, layers, only_keras3
from tests.support.partitioned import growing

SEED = 3, 4
random = tf.random


def uniform(dtype, **options):
    return lambda shape: random.stateless_uniform(shape, SEED, dtype=dtype, **options)


DRAWS = {
    "uniform": uniform(tf.float32),
    "half": uniform(tf.float16),
    "double": uniform(tf.float64),
    "integers": uniform(tf.int32, minval=3, maxval=1000),
    "normal": lambda shape: random.stateless_normal(shape, SEED),
    "truncated": lambda shape: random.stateless_truncated_normal(shape, SEED),
}
LAYOUTS = {
    "rows of 8": lambda x: x,
    "rows of 6": lambda x: x[:, :6],
    "rows of 3": lambda x: x[:, :3],
    "four rows each": lambda x: tf.reshape(x, [-1, 2]),
    "time first": lambda x: tf.transpose(x[:, :3]),
    "two views": lambda x: tf.concat([x, x], 0),
    "selected": lambda x: tf.boolean_mask(x[:, :5], x[:, 0] > 0),
}


def split_and_whole(draw, layout=LAYOUTS["rows of 8"], xla=False):
    def noisy(x):
        x = layout(x)
        return x * 0 + tf.cast(draw(tf.shape(x)), x.dtype)

    batch = Batch(tf.constant(growing(8)))
    step = Step(function=noisy, name="step", phase="predict", device="/CPU:0", jit_compile=xla)
    traces = traces_for(step, batch, [])
    splitter = Splitter(traces)
    assert splitter.partition(batch).split_draws
    split, whole = splitter.passes(batch, 4).outputs, traces.whole(batch.tensors).outputs
    return split.numpy(), whole.numpy(), codes(splitter.caveats(batch, partitioned=True))


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    ("draw", "layout"),
    [
        *((it, "rows of 6") for it in DRAWS),
        *(("uniform", it) for it in LAYOUTS if "6" not in it),
        ("normal", "four rows each"),
    ],
)
def test_a_stateless_draw_is_the_same_bit_for_bit(draw, layout, xla):
    split, whole, caveats = split_and_whole(DRAWS[draw], LAYOUTS[layout], xla)

    np.testing.assert_array_equal(split, whole)
    assert caveats == []


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (random.uniform, []),
        (lambda shape: random.uniform(shape, seed=1), ["random-draws"]),
        (lambda shape: tf.raw_ops.StatelessRandomUniform(shape=shape, seed=SEED), ["random-draws"]),
    ],
)
def test_any_other_draw_gives_each_sample_new_numbers_and_a_caveat_if_it_was_seeded(draw, expected):
    tf.random.set_seed(None)
    split, _, caveats = split_and_whole(draw)

    assert caveats == expected and len(np.unique(split)) == split.size


@only_keras3
@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_training_with_dropout_is_exact(xla, pool):
    def middle(x):
        return layers.GaussianNoise(0.1)(layers.Dropout(0.3)(hidden(x)))

    job = Job(lambda: classifier(middle=middle, jit_compile=xla))
    reference = job.plain()
    if not xla:  # A plain step that fails under XLA corrupts the process.
        with pool.leaving(TIGHT_MIB):
            job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(oomguard.Policy(require_exact=True))

    job.assert_same(run, reference)
    assert run.report.exact and run.report.plan.partitioned
