"""A U-Net for images of any size."""

import tensorflow as tf

from oomguard._compat.keras.version import keras

layers = keras.layers


class Join(layers.Layer):
    """Crops the upsampled features to the skip's size, so that any size of image works."""

    def call(self, inputs):
        skip, upsampled = inputs
        size = tf.shape(skip)
        return tf.concat([skip, upsampled[:, : size[1], : size[2]]], -1)

    def compute_output_shape(self, shapes):
        return (*shapes[0][:-1], shapes[0][-1] + shapes[1][-1])


def u_net(levels, width):
    def block(x, level):
        for _ in range(2):
            x = layers.Conv2D(width * 2**level, 3, padding="same", activation="relu")(x)
        return x

    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((None, None, 1))
    skips = []
    for level in range(levels):
        skips.append(block(x, level))
        x = layers.MaxPooling2D(padding="same")(skips[-1])
    x = block(x, levels)
    for level in reversed(range(levels)):
        x = block(Join()([skips[level], layers.UpSampling2D()(x)]), level)
    return keras.Model(inputs, layers.Conv2D(1, 1)(x))
