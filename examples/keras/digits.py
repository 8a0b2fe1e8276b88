"""Plain `fit` runs out of memory on a small convnet. `oomguard.fit` trains it.

The images are scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), enlarged.
Pass a file name to save a plot of the run's memory.
"""

import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Hides the allocator's dump.

import oomguard

oomguard.configure(memory_limit="128MiB")

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

keras = tf.keras


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((48, 48, 1)),
            keras.layers.Conv2D(48, 3, activation="relu"),
            keras.layers.MaxPooling2D(4),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(2),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.01),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        jit_compile=False,
    )
    return model


digits = load_digits()
x = np.kron(digits.images / 16, np.ones((6, 6)))[..., None].astype("float32")
order = np.random.default_rng(0).permutation(len(x))
data = {"x": x[order], "y": digits.target[order], "validation_split": 0.2}

print("Plain fit, at a batch size of 256. TensorFlow waits 10 s before it gives up...")
try:
    build().fit(**data, batch_size=256, epochs=6, verbose=0)
except tf.errors.ResourceExhaustedError as error:
    print(next(line for line in error.message.splitlines() if "OOM" in line).split(" on /")[0])
else:
    sys.exit("Plain fit finished, so this machine does not show the point of the demo.")

print("\noomguard.fit, with the same arguments:")
history = oomguard.fit(build(), **data, batch_size=256, epochs=6, verbose=2)
print(f"\n{history.report}")
print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.1%}")
if len(sys.argv) > 1:
    history.report.plot(sys.argv[1])
