"""Small networks that are deep enough for recomputation to halve their activations."""

from functools import partial

import numpy as np

from tests.support.jobs import compiled, distance, flat, keras, layers

# A hidden layer takes 1 MiB for a batch. Convolutions would add 30 MiB of scratch space on a CPU.
BATCH, LENGTH, WIDTH = 16, 512, 32


def normalised(x, width=WIDTH):
    return layers.ReLU()(layers.BatchNormalization()(layers.Dense(width, use_bias=False)(x)))


def residual(x):
    x = normalised(x)
    for _ in range(3):
        x = x + layers.Dropout(0.2)(normalised(x))
    return x


def u_shaped(x):
    skips = []
    for _ in range(2):
        skips.append(normalised(x))
        x = layers.MaxPooling1D()(skips[-1])
    x = normalised(x)
    for skip in reversed(skips):
        doubled = layers.Reshape((skip.shape[1], WIDTH))(layers.Dense(2 * WIDTH)(x))
        x = normalised(layers.Concatenate()([doubled, skip]))
    return x


def densely_connected(x):
    x = layers.Dense(WIDTH // 4)(x)
    for _ in range(5):
        grown = layers.Dense(WIDTH // 4)(layers.ReLU()(layers.BatchNormalization()(x)))
        x = layers.Concatenate()([x, grown])
    return x


def transformer(x):
    x = layers.Dense(16)(x)
    for _ in range(4):
        x = x + layers.MultiHeadAttention(1, 16, use_bias=False, dropout=0.1)(x, x)
        x = x + layers.Dense(16, "gelu")(x)
    return x


def tower(x, depth=8):
    """Keeps its samples apart."""
    for _ in range(depth):
        x = layers.Dense(WIDTH, "tanh")(x)
    return x


def network(body, *arguments, kind=keras.Model, length=LENGTH, **options):
    inputs = keras.Input((length, 4))
    pooled = layers.GlobalAveragePooling1D()(body(inputs))
    outputs = layers.Dense(3, "softmax", dtype="float32")(pooled)
    return compiled(kind(inputs, outputs), *arguments, **options)


def series(batch_size=BATCH, length=LENGTH, samples=None):
    """`fit`'s arguments for two batches and a short one."""
    samples = samples or 2 * batch_size + batch_size // 4
    random = np.random.default_rng(0)
    y = random.integers(0, 3, samples)
    x = random.normal(y[:, None, None] / 2, size=(samples, length, 4)).astype("float32")
    return {"x": x, "y": y, "batch_size": batch_size, "shuffle": False}


def statistics_distance(model, reference):
    """As `distance`, for BatchNorm's moving statistics, which start at 0 and 1."""
    found, expected = map(partial(filter, _is_statistic), (model.weights, reference.weights))
    expected = list(expected)
    if not expected:
        return 0
    initial = np.concatenate([np.full(v.shape, float("variance" in v.name)) for v in expected])
    return distance(flat(found), flat(expected), initial)


def _is_statistic(variable):
    return "moving_" in variable.name
