"""Two towers with in-batch negatives, at a batch that needs several times the 64 MiB allowed.

Gradient accumulation would contrast each pair with its own micro-batch alone. Two passes keep all
1024 pairs in the loss.
"""

import oomguard

oomguard.configure(memory_limit="64MiB")

import numpy as np
import tensorflow as tf

keras = tf.keras
keras.utils.set_random_seed(0)


def tower(inputs):
    features = keras.layers.Dense(256, "relu")(inputs)
    pooled = keras.layers.GlobalAveragePooling1D()(features)
    return keras.layers.UnitNormalization()(keras.layers.Dense(16)(pooled))


def info_nce(_, embeddings):
    """Each query should match its own key, and none of the batch's others."""
    queries, keys = tf.split(embeddings, 2, axis=-1)
    logits = 10 * tf.matmul(queries, keys, transpose_b=True)
    own = tf.range(tf.shape(logits)[0])
    return keras.losses.sparse_categorical_crossentropy(own, logits, from_logits=True)


inputs = [keras.Input((48, 4)), keras.Input((48, 4))]
model = keras.Model(inputs, keras.layers.Concatenate()([tower(view) for view in inputs]))
model.compile(keras.optimizers.Adam(0.01), info_nce)

random = np.random.default_rng(0)
topics = random.normal(size=(1024, 1, 4))
views = [(topics + random.normal(size=(1024, 48, 4)) / 4).astype("float32") for _ in inputs]

history = oomguard.fit(model, views, np.zeros(1024), batch_size=1024, epochs=12, verbose=0)
print(history.report)
print(f"Loss: {history.history['loss'][0]:.3f} to {history.history['loss'][-1]:.3f}")
