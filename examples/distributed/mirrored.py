"""MirroredStrategy, where each replica splits its share of the batch by its own memory.

With fewer than two GPUs, two logical CPUs stand in for them.
"""

import oomguard

oomguard.configure(memory_limit="96MiB")  # Before the strategy, which starts TensorFlow.

import numpy as np
import tensorflow as tf

keras = tf.keras

devices = policy = None
if len(tf.config.get_visible_devices("GPU")) < 2:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    devices = ["CPU:0", "CPU:1"]
    policy = oomguard.Policy(headroom=0.75)  # Unlike GPUs, they draw on the same memory.

with tf.distribute.MirroredStrategy(devices).scope():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(2048, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.002), "mse")

x = np.random.default_rng(0).normal(size=(32768, 8)).astype("float32")
history = oomguard.fit(model, x, x[:, :1], batch_size=16384, epochs=8, verbose=0, policy=policy)
losses = history.history["loss"]
print(history.report)
print(f"Loss: {losses[0]:.3f} to {losses[-1]:.3f}")
