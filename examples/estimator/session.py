"""A TF1 graph that is built for a batch which does not fit in 64 MiB, and one that never fits."""

import oomguard

oomguard.configure(memory_limit="64MiB")

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
samples = np.random.default_rng(0).normal(size=(4096, 8)).astype("float32")


@oomguard.retry(batch_size=4096)
def train(batch_size, width):
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        x = tf.placeholder(tf.float32, [batch_size, 8])
        hidden = tf.tanh(x @ tf.get_variable("hidden/kernel", [8, width]))
        predicted = hidden @ tf.get_variable("output/kernel", [width, 1])
        loss = tf.reduce_mean((predicted - x[:, :1]) ** 2)
        step = tf.train.AdamOptimizer(0.002).minimize(loss)

        with oomguard.session() as session:  # In place of tf.Session().
            session.run(tf.global_variables_initializer())
            return [session.run([loss, step], {x: samples[:batch_size]})[0] for _ in range(20)]


losses = train(width=2048)
print(train.report)
print(f"Loss: {losses[0]:.3f} to {losses[-1]:.3f}")

try:
    train(width=2**20)
except oomguard.OutOfMemoryError as error:
    print(error)
