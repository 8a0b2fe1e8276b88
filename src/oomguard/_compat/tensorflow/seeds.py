"""The seeds that TensorFlow gives its random operations."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed


def seed_eager_operations(bits: Callable[[int], int | None], most: int) -> None:
    """Seeds the first `most` unseeded eager operations and shuffles that `bits` answers for."""
    original, count = random_seed.get_seed, itertools.count()

    def get_seed(op_seed: Any) -> Any:
        seeds = original(op_seed)
        is_unseeded = seeds[0] is None and tf.executing_eagerly()
        if is_unseeded and (drawn := bits(60)) and next(count) < most:
            return divmod(drawn, 2**30)
        return seeds

    random_seed.get_seed = get_seed


def seed_generator() -> random.Random | None:
    """Returns what eager operations take their seeds from after `tf.random.set_seed`."""
    return getattr(context.context(), "_rng", None)
