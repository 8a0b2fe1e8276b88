"""A split must never be what turns the weights into NaN."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._execution.microbatch.finite import split_is_to_blame
from tests.support.jobs import codes, compiled, flat, hidden, keras, layers

ROWS, LENGTH = 4, 4096  # At most two rows fit in the memory that the tests leave.


def labelled_mean(labels, logits):
    is_labelled = tf.cast(labels >= 0, tf.float32)
    losses = keras.losses.sparse_categorical_crossentropy(tf.maximum(labels, 0), logits, True)
    return tf.reduce_sum(losses * is_labelled) / tf.reduce_sum(is_labelled)


def tagger_and_data(loss=labelled_mean, **options):
    inputs = keras.Input((None, 4))
    model = keras.Model(inputs, layers.Dense(3)(hidden(inputs)))
    x = np.random.default_rng(0).normal(size=(ROWS, LENGTH, 4)).astype("float32")
    return (
        compiled(model, loss=loss, metrics=None, **options),
        x,
        np.ones((ROWS, LENGTH), "int32"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("eager", [True, False], ids=["eager", "no-accumulation"])
def test_rows_with_no_labels_stop_an_inexact_split_before_it_spoils_the_weights(pool, eager):
    def untraceable(labels, logits):
        return labelled_mean(labels.numpy(), logits)

    model, x, y = tagger_and_data(untraceable if eager else labelled_mean, run_eagerly=eager)
    y[:2] = -100
    before = flat(model.weights)
    policy = oomguard.Policy(accumulate=eager, approximate=eager, recompute=False)
    with pool.leaving(19, for_data=2), pytest.raises(oomguard.OutOfMemoryError) as caught:
        oomguard.fit(model, x, y, ROWS, shuffle=False, verbose=0, policy=policy)

    assert "kept-whole" in codes(caught.value.report.events)
    assert "NaN or infinite on a micro-batch" in str(caught.value)
    np.testing.assert_array_equal(flat(model.weights), before)


def test_a_batch_that_is_nan_in_itself_trains_as_in_plain_keras(pool):
    model, x, y = tagger_and_data()
    x[2, 0, 0] = np.nan
    with pool.leaving(19, for_data=2):
        history = oomguard.fit(model, x, y, ROWS, shuffle=False, verbose=0)

    assert history.report.micro_batch_size < ROWS
    assert np.isnan(history.history["loss"][0]) and np.isnan(flat(model.weights)).all()


@pytest.mark.parametrize(
    ("unlabelled", "poisoned", "blamed"),
    [
        ({2, 3}, set(), True),
        (set(range(8)), set(), False),
        ({2, 3}, {5}, False),
        (set(), set(), False),
    ],
    ids=["one micro-batch", "no labels at all", "a bad sample too", "healthy"],
)
def test_the_split_is_blamed_only_if_the_whole_batch_is_finite(unlabelled, poisoned, blamed):
    def is_finite(*runs):
        rows = {row for run in runs for row in range(*run)}
        return bool(rows - unlabelled) and not rows & poisoned

    assert split_is_to_blame([(0, 2), (2, 4), (4, 6), (6, 8)], is_finite) == blamed
