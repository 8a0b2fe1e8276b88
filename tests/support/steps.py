"""Models with a `train_step` of their own."""

import tensorflow as tf

from tests.support.jobs import Job, classifier, keras

crossentropy = keras.losses.sparse_categorical_crossentropy


def own(kind, **options):
    return Job(lambda: classifier(kind=kind, metrics=None, **options))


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


class Clipping(OwnStep):
    def update(self, gradients):
        super().update(tf.clip_by_global_norm(gradients, 0.01)[0])
