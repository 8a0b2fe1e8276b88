"""The models of the recomputation benchmark, each written as blocks that can be wrapped by hand.

A model is a function that builds `forward(x, call)`, in which `call(block, x)` runs one block.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks.models import CLASSES, VOCABULARY, keras, layers


@dataclass(frozen=True)
class Network:
    blocks: list
    forward: Callable

    @property
    def weights(self):
        return [weight for block in self.blocks for weight in block.trainable_weights]


def _chain(blocks):
    def forward(x, call):
        for block in blocks:
            x = call(block, x)
        return x

    return Network(blocks, forward)


def application(name, last_in_block, shape):
    kind = getattr(keras.applications, name)
    model = kind(input_shape=shape, weights=None, classes=CLASSES, classifier_activation=None)
    ends = {}  # Of the layers that may end a block, the last one does.
    for layer in model.layers:
        if match := re.fullmatch(last_in_block, layer.name):
            ends[match[1]] = layer.output
    cuts = [model.input, *ends.values(), model.output]
    return _chain([keras.Model(start, end) for start, end in pairwise(cuts)])


def unet(_shape):
    def double(filters, *first):
        convolution = partial(layers.Conv2D, filters, 3, padding="same", use_bias=False)
        parts = [(convolution(), layers.BatchNormalization(), layers.ReLU()) for _ in range(2)]
        return keras.Sequential([*first, *parts[0], *parts[1]])

    down = [double(16), *(double(filters, layers.MaxPooling2D()) for filters in (32, 64, 128))]
    up = [(layers.Conv2DTranspose(filters, 2, 2), double(filters)) for filters in (64, 32, 16)]
    head = layers.Conv2D(CLASSES, 1)

    def forward(x, call):
        skips = []
        for block in down:
            skips.append(x)
            x = call(block, x)
        for widen, block in up:
            x = call(block, layers.concatenate([widen(x), skips.pop()]))
        return head(x)

    return Network([*down, *(part for pair in up for part in pair), head], forward)


def transformer(shape):
    def block():
        x = inputs = keras.Input((*shape, 128))
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normal, normal)
        wide = layers.Dense(512, "gelu")(layers.LayerNormalization()(x))
        return keras.Model(inputs, x + layers.Dropout(0.1)(layers.Dense(128)(wide)))

    embedding, head = layers.Embedding(VOCABULARY, 128), layers.Dense(CLASSES)
    body = _chain([block() for _ in range(12)])
    return Network(
        [embedding, *body.blocks, head], lambda x, call: head(body.forward(embedding(x), call))
    )


@dataclass(frozen=True)
class Job:
    """`label_axes` is how many of the batch's axes have a label each."""

    network: Callable
    batch_shape: tuple[int, ...]
    label_axes: int = 1

    def build(self):
        keras.utils.set_random_seed(0)
        return self.network(self.batch_shape[1:])

    def data(self):
        random, shape = np.random.default_rng(0), self.batch_shape
        x = (
            random.integers(VOCABULARY, size=shape)
            if len(shape) == 2
            else random.random(shape, "f")
        )
        return x, random.integers(CLASSES, size=shape[: self.label_axes])


def resnet(depth):
    return Job(partial(application, f"ResNet{depth}", r"(\w+_block\d+)_out"), (16, 128, 128, 3))


JOBS = {
    "resnet50": resnet(50),
    "mobilenet_v2": Job(
        partial(application, "MobileNetV2", r"(block_\d+|expanded_conv)_(project_BN|add)"),
        (16, 128, 128, 3),
    ),
    "efficientnet_b0": Job(
        partial(application, "EfficientNetB0", r"(block\d\w)_(project_bn|add)"), (12, 128, 128, 3)
    ),
    "unet": Job(unet, (16, 128, 128, 3), label_axes=3),
    "transformer": Job(transformer, (1, 1024), label_axes=2),
}
