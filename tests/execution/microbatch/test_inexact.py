"""Where no exact split fits, training stays sensible and the report says so."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support import steps
from tests.support.jobs import (
    TIGHT_MIB,
    Job,
    classifier,
    classify,
    codes,
    compiled,
    flat,
    hidden,
    keras,
    layers,
)
from tests.support.steps import own

NO_RECOMPUTING = oomguard.Policy(recompute=False)


def on_the_wide_layer(layer):
    return lambda x: layer()(hidden(x))


def batch_softmax():
    return layers.Lambda(lambda x: x + tf.nn.softmax(x, axis=0), name="mixer")


def split(job, pool, **options):
    with pool.leaving(TIGHT_MIB):
        return job.guarded(NO_RECOMPUTING, **options)


@pytest.mark.slow
@pytest.mark.smoke
def test_an_eager_step_is_taken_for_a_mean_or_a_sum(pool):
    job = own(steps.Summed, run_eagerly=True)
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    run = split(job, pool)

    assert run.report.failed_allocations >= 1
    job.assert_same(run, reference)
    assert codes(run.report.caveats) == ["not-analysed"]


def test_several_optimizers_each_make_one_update_a_batch(pool):
    job = own(steps.Alternating, middle=on_the_wide_layer(batch_softmax))
    reference, run = job.plain(), split(job, pool)

    assert run.iterations == int(run.model.second.iterations.numpy()) == reference.iterations
    assert job.distance(run, reference) < 0.2
    assert codes(run.report.caveats) == ["needs-whole-batch", "deferred-updates"]
    assert "mixer" in run.report.caveats[0]


def test_an_update_out_of_reach_is_made_for_each_micro_batch(pool):
    run = split(own(steps.NestedUpdate, middle=on_the_wide_layer(batch_softmax)), pool)

    assert run.iterations > 6
    assert codes(run.report.caveats) == ["update-per-micro-batch"]


@pytest.mark.slow
def test_plain_halving_is_training_on_the_micro_batches(pool):
    job = Job()
    even = {"x": job.data()["x"][:192], "y": job.data()["y"][:192]}
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails(**even, batch_size=96)
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(
            oomguard.Policy(plan_ahead=False, accumulate=False), **even, batch_size=96
        )

    assert run.report.micro_batch_size < 96
    job.assert_same(run, job.plain(**even, batch_size=run.report.micro_batch_size))
    assert not run.report.exact


def test_moving_statistics_keep_their_pace(pool, caplog):
    def middle(x):
        wide = layers.Dense(256, trainable=False)(x)
        return layers.BatchNormalization(momentum=0.8, name="norm")(wide)

    job = Job(lambda: classifier(middle=middle))
    reference, run = job.plain(), split(job, pool)

    mean, variance = (flat([it]) for it in run.model.get_layer("norm").non_trainable_weights)
    expected = [flat([it]) for it in reference.model.get_layer("norm").non_trainable_weights]
    np.testing.assert_allclose(mean, expected[0], rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(variance, expected[1], rtol=1e-2)
    assert codes(run.report.caveats) == ["batch-norm", "moving-state"]
    assert "norm" in run.report.caveats[0]
    assert caplog.text.count("BatchNorm") == 1


def test_each_micro_batch_gets_its_own_dropout_mask(pool):
    class Probe(keras.Model):
        def predict_step(self, data):
            return self(data[0] if isinstance(data, tuple) else data, training=True)

    inputs = keras.Input((None, 4))
    model = Probe(inputs, classify(layers.Dropout(0.5)(hidden(inputs))))
    guard = oomguard.OOMGuard()
    with pool.leaving(8):
        rows = oomguard.predict(model, np.ones((96, 64, 4)), 96, verbose=0, callbacks=[guard])

    assert guard.report.micro_batch_size < 96
    assert len(np.unique(rows, axis=0)) == 96
    assert "random-draws" in codes(guard.report.caveats)


def test_one_caveat_hides_no_other(pool):
    def middle(x):
        return layers.Dropout(0.1)(layers.BatchNormalization()(hidden(x)))

    report = split(Job(lambda: classifier(middle=middle)), pool, epochs=1).report

    assert codes(report.caveats) == ["batch-norm", "random-draws", "moving-state"]


def test_text_that_is_padded_by_the_batch_is_noticed():
    inputs = keras.Input((), dtype="string")
    words = layers.Embedding(4, 4)(layers.TextVectorization(vocabulary=["a", "b"])(inputs))
    model = compiled(keras.Model(inputs, classify(hidden(words))))
    texts = tf.data.Dataset.from_tensors((["a b"] * 4096, [0] * 4096))
    policy = oomguard.Policy(headroom=0.995, recompute=False)
    history = oomguard.fit(model, texts, verbose=0, policy=policy)

    assert codes(history.report.caveats) == ["needs-whole-batch"]
    assert "text_vectorization" in history.report.caveats[0]
