"""An Estimator whose batch does not fit in 64 MiB. It needs TensorFlow 2.15."""

import oomguard

oomguard.configure(memory_limit="64MiB")

import tempfile

import numpy as np
import tensorflow as tf

x = np.random.default_rng(0).normal(size=(8192, 8)).astype("float32")


def input_fn(params):
    data = tf.data.Dataset.from_tensor_slices(({"x": x}, x[:, :1]))
    return data.repeat().batch(params["batch_size"])


def small_batches():
    return input_fn({"batch_size": 512})


def model_fn(features, labels, mode, params):
    hidden = tf.keras.layers.Dense(2048, "tanh")(features["x"])
    loss = tf.compat.v1.losses.mean_squared_error(labels, tf.keras.layers.Dense(1)(hidden))
    optimizer = tf.compat.v1.train.AdamOptimizer(0.002)
    train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


with tempfile.TemporaryDirectory() as model_dir:
    config = tf.estimator.RunConfig(model_dir, tf_random_seed=0)
    estimator = tf.estimator.Estimator(model_fn, config=config, params={"batch_size": 8192})

    before = estimator.evaluate(small_batches, steps=4)
    report = oomguard.train(estimator, input_fn, steps=20)  # In place of estimator.train.
    after = estimator.evaluate(small_batches, steps=4)

print(report)
print(f"Loss: {before['loss']:.3f} to {after['loss']:.3f} at step {after['global_step']}")
