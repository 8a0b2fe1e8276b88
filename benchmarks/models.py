"""Models of many kinds, with random data, each small enough to train on two CPU cores.

The estimator's rules were worked out on `MODELS`. `HELD_OUT` checks them on others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.keras.version import keras

layers = keras.layers
CLASSES = 10
VOCABULARY = 4000
LARGE_VOCABULARY = 100_000


@dataclass(frozen=True)
class Case:
    """A builder and its data.

    Attributes:
        network: Returns the model, not yet compiled, for an input shape.
        input_shape: One sample of `x`.
        labels: "class", "token" (a class for each position), "mask", or None for no labels.
        batch_sizes: A small and a large one.
        vocabulary: If set, `x` holds tokens below this number.
    """

    network: Callable[[Any], Any]
    input_shape: tuple[int, ...]
    batch_sizes: tuple[int, int]
    labels: str | None = "class"
    vocabulary: int | None = None
    optimizer: Callable[[], Any] = keras.optimizers.Adam
    precision: str = "float32"

    def build(self, input_shape, jit_compile=False):
        """A builder, as `oomguard.fit` and `oomguard.estimate` take it."""
        keras.mixed_precision.set_global_policy(self.precision)
        try:
            model = self.network(input_shape)
            loss = self.labels and keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(self.optimizer(), loss, jit_compile=jit_compile)
        finally:
            keras.mixed_precision.set_global_policy("float32")
        return model

    def data(self, samples):
        """Returns `(x, y)`, the same each time."""
        random, shape = np.random.default_rng(0), (samples, *self.input_shape)
        if self.vocabulary:
            x = random.integers(1, self.vocabulary, shape, np.int32)
        else:
            x = random.random(shape, np.float32)
        axes = {"class": 1, "token": 2, "mask": 3}.get(self.labels)
        return x, axes and random.integers(0, CLASSES, shape[:axes], np.int32)


def _stack(shape, *parts, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *parts])


def _classifier(inputs, features):
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(features)))


def _normalised(x, convolution, activation="relu"):
    x = layers.BatchNormalization()(convolution(x))
    return layers.Activation(activation)(x) if activation else x


def mlp(shape):
    hidden = [part for _ in range(4) for part in (layers.Dense(512, "relu"), layers.Dropout(0.1))]
    return _stack(shape, *hidden, layers.Dense(CLASSES))


def wide_mlp(shape):
    return _stack(shape, *(layers.Dense(1024, "tanh") for _ in range(6)), layers.Dense(CLASSES))


def convnet(shape):
    blocks = [
        part
        for filters in (16, 32, 64)
        for part in (layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D())
    ]
    return _stack(shape, *blocks, layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(CLASSES))


def resnet(shape):
    inputs = keras.Input(shape)
    x = _normalised(inputs, layers.Conv2D(16, 3, padding="same"))
    for filters, stride in ((16, 1), (32, 2), (32, 1), (64, 2)):
        shortcut = x if stride == 1 else layers.Conv2D(filters, 1, stride)(x)
        x = _normalised(x, layers.Conv2D(filters, 3, stride, "same"))
        x = _normalised(x, layers.Conv2D(filters, 3, 1, "same"), activation=None)
        x = layers.ReLU()(x + shortcut)
    return _classifier(inputs, x)


def mobilenet(shape):
    return keras.applications.MobileNet(
        shape, alpha=0.25, weights=None, classes=CLASSES, classifier_activation=None
    )


def unet(shape):
    x = inputs = keras.Input(shape)
    skips = []
    for filters in (8, 16, 32):
        skips.append(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(skips[-1])
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = layers.Concatenate()([x, skip])
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
    return keras.Model(inputs, layers.Conv2D(CLASSES, 1)(x))


def transformer(shape):
    inputs = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 64)(inputs)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def lstm(shape):
    recurrent = [layers.LSTM(96, return_sequences=True), layers.LSTM(96)]
    return _stack((None, shape[-1]), *recurrent, layers.Dense(CLASSES))


def masked_gru(shape):
    embedding = layers.Embedding(VOCABULARY, 48, mask_zero=True)
    recurrent = layers.Bidirectional(layers.GRU(64, return_sequences=True))
    return _stack((None,), embedding, recurrent, layers.Dense(CLASSES), dtype="int32")


def language_model(shape):
    context = layers.Conv1D(64, 3, padding="causal", activation="relu")
    embedding = layers.Embedding(VOCABULARY, 64)
    return _stack(shape, embedding, context, layers.Dense(VOCABULARY), dtype="int32")


def embedding_table(shape):
    pooled = [layers.Embedding(LARGE_VOCABULARY, 64), layers.GlobalAveragePooling1D()]
    return _stack(shape, *pooled, layers.Dense(CLASSES), dtype="int32")


class GatedNetwork(keras.Model):
    def __init__(self, shape):
        super().__init__()
        self.values = [layers.Dense(256) for _ in range(3)]
        self.gates = [layers.Dense(256, "sigmoid") for _ in range(3)]
        self.head = layers.Dense(CLASSES)

    def call(self, x):
        for value, gate in zip(self.values, self.gates, strict=True):
            x = tf.nn.silu(value(x)) * gate(x)
        return self.head(x)


class VariationalAutoencoder(keras.Model):
    """Has its own `train_step`, and no `call`."""

    def __init__(self, shape):
        super().__init__()
        self.encoder = _stack(shape, layers.Dense(400, "relu"), layers.Dense(64))
        self.decoder = _stack((32,), layers.Dense(400, "relu"), layers.Dense(shape[0]))

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(self.encoder(x), 2, axis=1)
            code = mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean))
            error = tf.nn.sigmoid_cross_entropy_with_logits(x, self.decoder(code))
            divergence = (mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
            loss = tf.reduce_mean(tf.reduce_sum(error, 1) + tf.reduce_sum(divergence, 1))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}


def frozen_backbone(shape):
    backbone = _stack(shape, *(layers.Conv2D(24, 3, activation="relu") for _ in range(3)))
    backbone.trainable = False
    inputs = keras.Input(shape)
    return _classifier(inputs, layers.Conv2D(32, 3, 2, activation="relu")(backbone(inputs)))


def _momentum():
    return keras.optimizers.SGD(momentum=0.9)


MODELS = {
    "mlp": Case(mlp, (256,), (1024, 4096)),
    "wide_mlp": Case(wide_mlp, (1024,), (32, 512)),
    "mixed_mlp": Case(mlp, (256,), (1024, 4096), precision="mixed_bfloat16"),
    "convnet": Case(convnet, (96, 96, 3), (32, 128)),
    "resnet": Case(resnet, (32, 32, 3), (32, 128), optimizer=_momentum),
    "mobilenet": Case(mobilenet, (96, 96, 3), (16, 64), optimizer=keras.optimizers.RMSprop),
    "unet": Case(unet, (96, 96, 3), (16, 48), "mask"),
    "frozen_backbone": Case(frozen_backbone, (64, 64, 3), (32, 128)),
    "transformer": Case(transformer, (128,), (16, 64), vocabulary=VOCABULARY),
    "lstm": Case(lstm, (80, 16), (64, 256)),
    "masked_gru": Case(masked_gru, (60,), (64, 256), "token", vocabulary=VOCABULARY),
    "language_model": Case(language_model, (64,), (16, 64), "token", vocabulary=VOCABULARY),
    "embedding_table": Case(embedding_table, (50,), (256, 4096), vocabulary=LARGE_VOCABULARY),
    "subclassed": Case(GatedNetwork, (128,), (2048, 8192), optimizer=keras.optimizers.AdamW),
    "custom_step": Case(VariationalAutoencoder, (784,), (512, 2048), labels=None),
}


def densenet(shape):
    inputs = keras.Input(shape)
    x = layers.Conv2D(16, 3, padding="same")(inputs)
    for index in range(6):
        grown = layers.Conv2D(12, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(x)))
        x = layers.Concatenate()([x, grown])
        x = layers.AveragePooling2D(2)(x) if index == 2 else x
    return _classifier(inputs, x)


def squeeze_excite(shape):
    x = inputs = keras.Input(shape)
    for filters in (24, 48, 96):
        x = _normalised(x, layers.SeparableConv2D(filters, 3, 2, "same"), "swish")
        x = x * layers.Dense(filters, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    return _classifier(inputs, x)


def mixer(shape):
    inputs = keras.Input(shape)
    x = layers.Reshape((-1, 64))(layers.Conv2D(64, 4, 4)(inputs))
    for _ in range(3):
        across = layers.Permute((2, 1))(layers.LayerNormalization()(x))
        x = x + layers.Permute((2, 1))(layers.Dense(x.shape[1], "gelu")(across))
        x = x + layers.Dense(64)(layers.Dense(128, "elu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalMaxPooling1D()(x)))


def wavenet(shape):
    inputs = keras.Input(shape)
    x = layers.Dense(32)(inputs)
    for rate in (1, 2, 4, 8):
        signal, gate = (
            layers.Conv1D(32, 2, padding="causal", dilation_rate=rate, activation=activation)(x)
            for activation in ("tanh", "sigmoid")
        )
        x = x + layers.Dense(32)(signal * gate)
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def attentive_rnn(shape):
    inputs = keras.Input(shape)
    states = layers.SimpleRNN(128, return_sequences=True)(inputs)
    context = layers.GlobalAveragePooling1D()(layers.Attention()([states, states]))
    return keras.Model(inputs, layers.Dense(CLASSES)(context))


def upsampler(shape):
    parts = [
        part
        for filters in (32, 16)
        for part in (layers.Conv2D(filters, 3, 1, "same"), layers.PReLU(), layers.UpSampling2D())
    ]
    return _stack(shape, *parts, layers.GlobalAveragePooling2D(), layers.Dense(CLASSES))


HELD_OUT = {
    "densenet": Case(densenet, (32, 32, 3), (16, 64), optimizer=keras.optimizers.Nadam),
    "squeeze_excite": Case(squeeze_excite, (96, 96, 3), (32, 128)),
    "mixer": Case(mixer, (32, 32, 3), (64, 256), optimizer=keras.optimizers.Adamax),
    "wavenet": Case(wavenet, (512, 4), (32, 128), "token"),
    "attentive_rnn": Case(attentive_rnn, (100, 16), (64, 256), optimizer=keras.optimizers.Adagrad),
    "upsampler": Case(upsampler, (32, 32, 3), (16, 64), optimizer=keras.optimizers.SGD),
}
CASES = MODELS | HELD_OUT
