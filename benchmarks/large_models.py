"""The models of the recomputation benchmark, whose activations dwarf their weights' gradients."""

from functools import partial

from benchmarks.models import CLASSES, VOCABULARY, Case, keras, layers


def application(name, shape):
    kind = getattr(keras.applications, name)
    return kind(input_shape=shape, weights=None, classes=CLASSES, classifier_activation=None)


def unet(shape):
    def block(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = inputs = keras.Input(shape)
    skips = []
    for filters in (16, 32, 64):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 128)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(CLASSES, 1)(x))


def transformer(shape):
    inputs = keras.Input(shape, dtype="int32")
    x = layers.Embedding(VOCABULARY, 128)(inputs)
    for _ in range(12):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normal, normal)
        wide = layers.Dense(512, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(128)(wide))
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def _case(network, shape, batch_size, *more, **options):
    return Case(network, shape, (batch_size,) * 2, *more, optimizer=keras.optimizers.SGD, **options)


LARGE = {
    "resnet50": _case(partial(application, "ResNet50"), (128, 128, 3), 16),
    "mobilenet_v2": _case(partial(application, "MobileNetV2"), (128, 128, 3), 16),
    "efficientnet_b0": _case(partial(application, "EfficientNetB0"), (128, 128, 3), 12),
    "unet": _case(unet, (128, 128, 3), 16, "mask"),
    "transformer": _case(transformer, (1024,), 1, "token", vocabulary=VOCABULARY),
}
