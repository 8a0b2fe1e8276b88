"""A BatchNorm network that does not fit ends at the weights of a run with plenty of memory.

Micro-batches would change BatchNorm's statistics, so oomguard recomputes activations instead.
The images are scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), enlarged.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Hides the allocator's dump.

import numpy as np
from sklearn.datasets import load_digits

import oomguard

CAP = "96MiB"


def build():
    from tensorflow import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((16, 16, 1))])
    for _ in range(6):
        model.add(keras.layers.Conv2D(16, 3, padding="same", use_bias=False))
        model.add(keras.layers.BatchNormalization())
        model.add(keras.layers.Activation("tanh"))
    model.add(keras.layers.AveragePooling2D(4))
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dense(10, activation="softmax"))
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["acc"], jit_compile=False)
    return model


def arguments():
    digits = load_digits()
    x = np.kron(digits.images / 16, np.ones((2, 2)))[..., None].astype("float32")
    return {"x": x, "y": digits.target, "batch_size": 360, "shuffle": False, "verbose": 2}


def flat(model):
    """The weights and the moving statistics, as one vector."""
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def train_with_plenty_of_memory():
    model = build()
    model.fit(**arguments())
    return flat(model)


def error_under_the_cap():
    oomguard.configure(memory_limit=CAP)
    import tensorflow as tf

    try:
        build().fit(**arguments())
    except tf.errors.ResourceExhaustedError as error:
        return next(line for line in error.message.splitlines() if "OOM" in line).split(" on /")[0]
    sys.exit("Plain Keras finished, so this machine does not show the point of the example.")


def in_another_process(function):
    """The cap holds for a whole process, and a failed run leaves its memory in pieces."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()


def main():
    print("Plain Keras, with no cap:", flush=True)
    expected = in_another_process(train_with_plenty_of_memory)

    print("\nPlain Keras, under the cap. TensorFlow waits 10 s before it gives up...", flush=True)
    print(in_another_process(error_under_the_cap))

    print("\noomguard.fit, under the cap:")
    oomguard.configure(memory_limit=CAP)
    model = build()
    initial = flat(model)
    print(oomguard.fit(model, **arguments()).report)
    distance = np.linalg.norm(flat(model) - expected) / np.linalg.norm(expected - initial)
    print(f"Distance from the uncapped run's weights, as a share of their movement: {distance:.1e}")


if __name__ == "__main__":
    main()
