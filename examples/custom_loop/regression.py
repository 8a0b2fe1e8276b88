"""A hand-written training loop whose batch does not fit in 64 MiB."""

import oomguard

oomguard.configure(memory_limit="64MiB")

import numpy as np
import tensorflow as tf

keras = tf.keras
keras.utils.set_random_seed(0)

model = keras.Sequential(
    [keras.Input((8,)), keras.layers.Dense(2048, "tanh"), keras.layers.Dense(1)]
)
optimizer = keras.optimizers.Adam(0.002)


@oomguard.step(optimizer)  # In place of @tf.function.
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return loss


x = np.random.default_rng(0).normal(size=(8192, 8)).astype("float32")
losses = [float(train_step(x, x[:, :1])) for _ in range(20)]
print(train_step.report)
print(f"Loss: {losses[0]:.3f} to {losses[-1]:.3f}")
