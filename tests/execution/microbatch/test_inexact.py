"""Where a split cannot be vouched for, training stays sensible and the report says so."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from oomguard._compat.keras import losses
from tests.support.jobs import (
    BATCH,
    REACTIVE,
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

crossentropy = keras.losses.sparse_categorical_crossentropy


class OwnStep(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(*data)
        self.update(tape.gradient(loss, self.trainable_weights))
        return {"own": loss}

    def loss_of(self, x, y):
        return tf.reduce_mean(crossentropy(y, self(x, training=True)))

    def update(self, gradients):
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))


class Tracked(OwnStep):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tracker = keras.metrics.Mean(name="tracker")

    def train_step(self, data):
        self.tracker.update_state(super().train_step(data)["own"])
        return {"named_otherwise": self.tracker.result()}


class Summed(OwnStep):
    def loss_of(self, x, y):
        return tf.reduce_sum(crossentropy(y, self(x, training=True))) / 100


class Decorated(OwnStep):
    @tf.function
    def train_step(self, data):
        return OwnStep.train_step(self, data)


class StaticBatch(OwnStep):
    def loss_of(self, x, y):
        return tf.reduce_sum(crossentropy(y, self(x, training=True))) / x.shape[0]


class Alternating(OwnStep):
    """Like a GAN's step, its second update starts from the result of its first."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.second = keras.optimizers.SGD(0.05)

    def train_step(self, data):
        halves = self.trainable_weights[:2], self.trainable_weights[2:]
        for optimizer, weights in zip((self.optimizer, self.second), halves, strict=True):
            with tf.GradientTape() as tape:
                loss = self.loss_of(*data)
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"own": loss}


class NestedUpdate(OwnStep):
    @tf.function
    def update(self, gradients):
        OwnStep.update(self, gradients)


class Centre(layers.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, axis=0)


class Annealed(layers.Layer):
    """Its loss is a sum, which no trial can show while its weight is zero."""

    def call(self, x):
        self.add_loss(0 * tf.reduce_sum(x))
        return x


class Worst(keras.metrics.Sum):
    def update_state(self, y, predictions, sample_weight=None):
        super().update_state(tf.reduce_max(predictions))


def softmax_over_the_batch(x):
    shares = layers.Softmax(axis=-2)(layers.GlobalAveragePooling1D()(x))
    return hidden(layers.Multiply()([x, layers.Reshape((1, 4))(shares)]))


def own(kind, **options):
    return Job(lambda: classifier(kind=kind, metrics=None, **options))


def with_loss(function):
    return Job(lambda: classifier(loss=function))


def with_layer(layer):
    return Job(lambda: classifier(middle=lambda x: hidden(layer()(x))))


UNVOUCHED = {
    "mean": own(OwnStep),
    "tracked": own(Tracked),
    "summed": own(Summed),
    "decorated": own(Decorated),
    "eager": own(OwnStep, run_eagerly=True),
    "per-sample-loss": with_loss(lambda y, p: crossentropy(y, p)),
    "mean-loss": with_loss(lambda y, p: tf.reduce_mean(crossentropy(y, p))),
    "sum-loss": with_loss(lambda y, p: tf.reduce_sum(crossentropy(y, p)) / 100),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", UNVOUCHED.values(), ids=UNVOUCHED)
def test_own_steps_and_losses_come_out_right_but_are_not_called_exact(job, pool):
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(REACTIVE)

    assert run.report.failed_allocations >= 1
    job.assert_same(run, reference)
    assert not run.report.exact


@pytest.mark.parametrize("kind", [Alternating, NestedUpdate])
def test_a_step_that_cannot_wait_for_its_update_is_plain_while_it_fits(kind):
    job = own(kind)
    run = job.guarded()

    job.assert_same(run, job.plain(), tolerance=1e-5)
    assert run.report.exact


def test_a_step_that_needs_a_static_batch_size_is_traced_for_each(pool):
    with pool.leaving(TIGHT_MIB):
        run = own(StaticBatch).guarded()

    assert run.report.micro_batch_size < BATCH
    own(OwnStep).assert_same(run, own(OwnStep).plain())


@pytest.mark.slow
def test_several_optimizers_each_make_one_update_a_batch(pool):
    job = own(Alternating)
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(REACTIVE)

    assert run.iterations == int(run.model.second.iterations.numpy()) == reference.iterations
    assert job.distance(run, reference) < 0.2
    assert "deferred-updates" in codes(run.report.caveats)


def test_an_update_out_of_reach_is_made_for_each_micro_batch(pool):
    with pool.leaving(TIGHT_MIB):
        run = own(NestedUpdate).guarded()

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
    job = with_layer(lambda: layers.BatchNormalization(momentum=0.8))
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded()

    mean, variance = (flat([weight]) for weight in run.model.non_trainable_weights)
    expected = [flat([weight]) for weight in reference.model.non_trainable_weights]
    np.testing.assert_allclose(mean, expected[0], rtol=1e-4)
    np.testing.assert_allclose(variance, expected[1], rtol=1e-2)
    assert codes(run.report.caveats)[0] == "batch-norm"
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


@pytest.mark.parametrize(
    ("job", "code"),
    [
        (with_layer(Centre), "mixes-samples"),
        (with_layer(lambda: layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))), "mixes-samples"),
        (with_loss(lambda y, p: crossentropy(y, p) / tf.reduce_max(p)), "own-loss"),
        (
            Job(lambda: classifier(metrics=[lambda y, p: tf.reduce_max(p)])),
            "averaged-metric",
        ),
        (Job(lambda: classifier(metrics=[Worst()])), "own-metric"),
        (with_layer(Annealed), "added-loss"),
        (Job(lambda: classifier(middle=softmax_over_the_batch)), "mixes-samples"),
    ],
    ids=["layer", "lambda", "loss", "metric", "metric-class", "added-loss", "negative-axis"],
)
def test_coupled_samples_are_noticed(job, code, pool):
    with pool.leaving(TIGHT_MIB):
        report = job.guarded(epochs=1).report

    assert code in codes(report.caveats)


def test_one_caveat_hides_no_other(pool):
    def middle(x):
        return hidden(layers.Dropout(0.1)(layers.BatchNormalization()(x)))

    with pool.leaving(TIGHT_MIB):
        report = Job(lambda: classifier(middle=middle, metrics=[Worst()])).guarded(epochs=1).report

    assert {"batch-norm", "random-draws", "own-metric"} <= set(codes(report.caveats))


def test_a_keras_whose_losses_cannot_be_watched_is_not_called_exact(pool, monkeypatch):
    monkeypatch.setattr(losses, "_REDUCERS", [("losses.loss", "renamed")] * 2)
    with pool.leaving(TIGHT_MIB):
        report = Job().guarded(epochs=1).report

    assert codes(report.caveats) == ["unseen-loss"]


def test_text_that_is_padded_by_the_batch_is_noticed():
    inputs = keras.Input((), dtype="string")
    words = layers.Embedding(4, 4)(layers.TextVectorization(vocabulary=["a", "b"])(inputs))
    model = compiled(keras.Model(inputs, classify(hidden(words))))
    texts = tf.data.Dataset.from_tensors((["a b"] * 4096, [0] * 4096))
    policy = oomguard.Policy(headroom=0.995, recompute=False)
    history = oomguard.fit(model, texts, verbose=0, policy=policy)

    assert "text-padding" in codes(history.report.caveats)


@pytest.mark.slow
def test_mixed_precision_is_as_close_as_float16_allows(pool):
    def build():
        inputs = keras.Input((None, 4))
        features = hidden(hidden(inputs, dtype="mixed_float16")[..., :8], dtype="mixed_float16")
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1))
        return compiled(keras.Model(inputs, classify(features)), optimizer)

    job = Job(build)
    reference = job.plain()
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(REACTIVE)

    assert run.report.failed_allocations >= 1
    job.assert_same(run, reference)
