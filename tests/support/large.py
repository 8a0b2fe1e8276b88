"""Jobs whose weights take `MIB_OF_WEIGHTS`, and far more than their activations."""

from functools import partial

import numpy as np

from tests.support.jobs import Job, compiled, keras, layers

MIB_OF_WEIGHTS = 32
SIDE, WORDS, WIDTH = 128, 2**17, 512


def with_adam(inputs, outputs, **options):
    optimizer = keras.optimizers.Adam(1e-3, epsilon=1e-5)
    return compiled(keras.Model(inputs, outputs), optimizer, "mse", metrics=None, **options)


def flattened(**options):
    """An image at its full size, flattened into one `Dense` layer."""
    images = keras.Input((SIDE, SIDE, 1))
    features = layers.Flatten()(layers.Dense(4, "tanh")(images))
    return with_adam(images, layers.Dense(1)(layers.Dense(128, "tanh")(features)), **options)


def table(**options):
    ids = keras.Input((16,), dtype="int32")
    return with_adam(
        ids, layers.Dense(1)(layers.Flatten()(layers.Embedding(WORDS, 64)(ids))), **options
    )


def many_layers(last=lambda x: x, **options):
    x = inputs = keras.Input((WIDTH,))
    for _ in range(MIB_OF_WEIGHTS):
        x = x + 0.1 * layers.Dense(WIDTH, "tanh")(x)
    return with_adam(inputs, layers.Dense(1)(last(x)), **options)


def _job(build, draw, samples=8, **options):
    random = np.random.default_rng(0)
    data = {"x": draw(random, samples), "y": random.normal(size=(samples, 1)), "shuffle": False}
    return Job(partial(build, **options), lambda: data, {"epochs": 1, "batch_size": samples // 2})


JOBS = {
    "flattened": partial(_job, flattened, lambda it, n: it.random((n, SIDE, SIDE, 1), "float32")),
    "table": partial(_job, table, lambda it, n: it.integers(WORDS, size=(n, 16), dtype="int32")),
    "layers": partial(_job, many_layers, lambda it, n: it.random((n, WIDTH), "float32")),
}
