"""Models whose memory grows with one sequence: by its logits, its attention scores, or both."""

import numpy as np
import tensorflow as tf

from tests.support.jobs import compiled, keras, layers

FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def texts(samples, length, words, padded=False, seed=0):
    """Token ids, and the next token of each. Padded texts end in zeros."""
    ids = np.random.default_rng([seed, length]).integers(1, words, (samples, length + 1), "int32")
    for at, row in enumerate(ids if padded else ()):
        row[length - length // 5 - at :] = 0
    return ids[:, :-1], ids[:, 1:]


def on_tokens(body, loss=FROM_LOGITS, **options):
    ids = keras.Input((None,), dtype="int32")
    return compiled(keras.Model(ids, body(ids)), loss=loss, **options)


def large_vocabulary(words, width=16, **options):
    def body(ids):
        return layers.Dense(words)(layers.Dense(width, "tanh")(layers.Embedding(words, width)(ids)))

    return on_tokens(body, **options)


def attending(words, width=16, heads=2, depth=1, dropout=0.0, mask_zero=False, **options):
    def body(ids):
        x = layers.Embedding(words, width, mask_zero=mask_zero)(ids)
        for _ in range(depth):
            attention = layers.MultiHeadAttention(heads, width // heads, dropout=dropout)
            x = layers.Add()([x, attention(x, x, use_causal_mask=True)])
        return layers.Dense(words)(x)

    return on_tokens(body, **options)


class LowRank(layers.Layer):
    """A frozen matrix with a LoRA adapter."""

    def __init__(self, inputs, outputs, rank=4):
        super().__init__()
        self.frozen = self.add_weight(name="frozen", shape=(inputs, outputs), trainable=False)
        self.down = self.add_weight(name="down", shape=(inputs, rank))
        self.up = self.add_weight(name="up", shape=(rank, outputs))

    def call(self, x):
        return x @ self.frozen + x @ self.down @ self.up


def rotated(x):
    """Rotary positions, for (batch, tokens, heads, features)."""
    half = x.shape[-1] // 2
    angles = tf.range(tf.shape(x)[1], dtype="float32")[:, None, None] / 1e4 ** (
        tf.range(half, dtype="float32") / half
    )
    cos, sin = (tf.cast(wave(angles), x.dtype) for wave in (tf.cos, tf.sin))
    first, second = tf.split(x, 2, -1)
    return tf.concat([first * cos - second * sin, second * cos + first * sin], -1)


def normalized(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6)


class Block(layers.Layer):
    """Rotary positions, four query heads in two groups, and a gated feed-forward layer."""

    def __init__(self, width, hidden):
        super().__init__()
        self.features = width // 4
        self.query, self.out = LowRank(width, width), LowRank(width, width)
        self.key, self.value = LowRank(width, width // 2), LowRank(width, width // 2)
        self.gate, self.up = LowRank(width, hidden), LowRank(width, hidden)
        self.down = LowRank(hidden, width)

    def call(self, x):
        batch, length, h = tf.shape(x)[0], tf.shape(x)[1], normalized(x)

        def heads(flat, *counts):
            return tf.reshape(flat, [batch, length, *counts, self.features])

        query = heads(rotated(heads(self.query(h), 4)), 2, 2) * self.features**-0.5
        key, value = rotated(heads(self.key(h), 2)), heads(self.value(h), 2)
        scores = tf.einsum("btkgh,bskh->bkgts", query, key)
        is_past = tf.linalg.band_part(tf.ones([length, length], "bool"), -1, 0)
        weights = tf.nn.softmax(tf.where(is_past, scores, tf.constant(-1e4, scores.dtype)))
        mixed = tf.einsum("bkgts,bskh->btkgh", weights, value)
        x += self.out(tf.reshape(mixed, [batch, length, 4 * self.features]))
        h = normalized(x)
        return x + self.down(tf.nn.gelu(self.gate(h)) * self.up(h))


class Decoder(layers.Layer):
    """Its output projection is tied to its embeddings."""

    def __init__(self, words, width, hidden, depth):
        super().__init__()
        self.table = self.add_weight(name="table", shape=(words, width), initializer="normal")
        self.blocks = [Block(width, hidden) for _ in range(depth)]

    def call(self, ids):
        x = tf.gather(tf.convert_to_tensor(self.table), ids)
        for block in self.blocks:
            x = block(x)
        return tf.einsum("btd,vd->btv", normalized(x), self.table)


def decoder(words, width=16, hidden=48, depth=2, **options):
    return on_tokens(Decoder(words, width, hidden, depth), **options)
