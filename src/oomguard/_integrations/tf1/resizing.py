"""Shrinking images inside a TF1 graph, by the rules that `fit` follows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow import estimator as private
from oomguard._images.scale import Scale
from oomguard._types import AnyTensor, ConfigProto, Function, Nest


@dataclass(frozen=True)
class _Change:
    """What a scale does to one tensor of the sample."""

    before: tf.TensorSpec
    after: tuple[int, int]
    blend: bool


class Resizing:
    """Does to a graph's features and labels what `scale` does to the eager `sample`."""

    def __init__(self, scale: Scale, sample: tuple[Nest, Nest]) -> None:
        self.scale = scale
        with private.eagerly():
            features, labels = map(tf.nest.flatten, scale.apply(sample))
        before = map(tf.nest.flatten, sample)
        self._features = [
            change
            for pair in zip(next(before), features, strict=True)
            if (change := _change(*pair))
        ]
        self._labels = {
            position: _change(*pair, blend=position in scale.blended)
            for position, pair in enumerate(zip(next(before), labels, strict=True))
        }

    def __call__(self, features: Nest, labels: Nest) -> tuple[Nest, Nest]:
        # Features are known by their shape, since those for serving may be nested another way.
        def feature(leaf: AnyTensor) -> AnyTensor:
            fitting = (c for c in self._features if _could_be(leaf, c.before))
            return _resize(leaf, next(fitting, None))

        leaves = enumerate(tf.nest.flatten(labels))
        resized = [_resize(leaf, self._labels.get(position)) for position, leaf in leaves]
        return tf.nest.map_structure(feature, features), tf.nest.pack_sequence_as(labels, resized)

    def call_model(
        self, call: Function, features: Nest, labels: Nest, mode: str, config: ConfigProto
    ) -> Any:
        return call(*self(features, labels), mode, config)


def _change(before: AnyTensor, after: AnyTensor, blend: bool = True) -> _Change | None:
    if before is after:
        return None
    return _Change(tf.TensorSpec([None, *before.shape[1:]], before.dtype), after.shape[1:3], blend)


def _could_be(leaf: AnyTensor, spec: tf.TensorSpec) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and spec.is_compatible_with(leaf)


def _resize(images: AnyTensor, change: _Change | None) -> AnyTensor:
    if change is None or images is None:
        return images
    ratio = np.divide(change.after, change.before.shape[1:3])
    planes = images if change.before.shape.rank == 4 else images[..., None]
    with tf.device("/cpu:0"):
        size: Any = list(change.after)
        if not images.shape[1:3].is_fully_defined():
            size = tf.cast(tf.round(tf.cast(tf.shape(images)[1:3], tf.float64) * ratio), tf.int32)
        if change.blend:
            resized = tf.image.resize(planes, size, antialias=True)
            resized = tf.round(resized) if images.dtype.is_integer else resized
        else:
            whole = tf.cast(planes, tf.uint8) if images.dtype.is_bool else planes
            resized = tf.image.resize(whole, size, "nearest")
        resized = tf.cast(resized, images.dtype)
    return resized if change.before.shape.rank == 4 else resized[..., 0]
