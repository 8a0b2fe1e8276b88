"""Tiles against the whole input, for each kind of layer. Memory plays no part here."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from oomguard._execution.tiler import Tiler
from oomguard._planning.tiles import tile_shapes
from tests.support.jobs import keras, layers

IMAGES = (2, 45, 38, 3)


def conv(*args, padding="same", **options):
    return layers.Conv2D(4, *args, padding=padding, activation="tanh", **options)


def chain(*steps):
    def run(x):
        for step in steps:
            x = step(x)
        return x

    return run


def with_skip(down, up):
    """One level of a U-Net. `up` also gets the size to return to."""
    first, last = conv(3), conv(3)

    def run(x):
        skip = first(x)
        return last(tf.concat([skip, up(down(skip), tf.shape(skip)[1:3])], -1))

    return run


def cropped(up):
    return lambda x, size: up(x)[:, : size[0], : size[1]]


def padded_to_fours(inner):
    def run(x):
        height, width = tf.unstack(tf.shape(x)[1:3])
        padded = tf.pad(x, [[0, 0], [0, -height % 4], [0, -width % 4], [0, 0]], "REFLECT")
        return tf.image.crop_to_bounding_box(inner(padded), 0, 0, height, width)

    return run


def gated():
    gate = layers.Dense(3, "sigmoid")
    return lambda x: tf.nn.softmax(x * gate(x))


def pool(**options):
    return layers.MaxPooling2D(**{"padding": "same", **options})


LOCAL = {
    "strides": lambda: chain(conv(4, strides=2), conv(3, strides=3, padding="valid")),
    "dilations": lambda: chain(conv(3, dilation_rate=2), conv(3, dilation_rate=(3, 1))),
    "groups": lambda: chain(conv(1), conv(3, groups=2), layers.SeparableConv2D(2, 5, 2, "same")),
    "pools": lambda: chain(layers.AveragePooling2D(3, 2, "same"), pool(padding="valid")),
    "transposed": lambda: chain(
        layers.Conv2DTranspose(2, 3, 2, "same"), layers.Conv2DTranspose(2, 4, 3, "valid")
    ),
    "nearest": lambda: with_skip(pool(), cropped(layers.UpSampling2D())),
    "bilinear": lambda: chain(layers.UpSampling2D((3, 2), interpolation="bilinear"), conv(3)),
    "bicubic": lambda: chain(conv(3), layers.UpSampling2D(interpolation="bicubic")),
    "resized to the skip": lambda: with_skip(pool(), tf.image.resize),
    "resized to the skip, nearest": lambda: with_skip(
        pool(padding="valid"), lambda x, size: tf.image.resize(x, size, "nearest")
    ),
    "aligned corners": lambda: with_skip(
        pool(), lambda x, size: tf.compat.v1.image.resize_bilinear(x, size, align_corners=True)
    ),
    "halved": lambda: chain(conv(3), lambda x: tf.image.resize(x, tf.shape(x)[1:3] // 2)),
    "padded": lambda: padded_to_fours(chain(conv(3, strides=4), layers.UpSampling2D(4))),
    "crops": lambda: chain(
        layers.ZeroPadding2D((2, (0, 3))), conv(3), layers.Cropping2D(((4, 1), 2)), conv(3)
    ),
    "slices": lambda: chain(conv(3), lambda x: x[:, 1::2, None, -30:, ..., 1]),
    "pixel shuffle": lambda: chain(
        conv(3), lambda x: tf.nn.depth_to_space(x, 2), lambda x: tf.nn.space_to_depth(x, 2)
    ),
    "normalised": lambda: chain(
        conv(3), layers.BatchNormalization(), layers.LayerNormalization(), layers.Dropout(0.5)
    ),
    "dense": lambda: chain(gated(), conv(3), lambda x: tf.squeeze(tf.argmax(x[..., None], 3))),
    "divided by its size": lambda: lambda x: x / tf.cast(tf.size(x), x.dtype) * x.shape[1],
    "transposed axes": lambda: chain(conv((5, 1)), layers.Permute((2, 1, 3)), conv((3, 1))),
    "several outputs": lambda: chain(
        conv(3), lambda x: {"fine": x, "coarse": (tf.nn.avg_pool(x, 4, 4, "SAME"), None)}
    ),
}
CASES = {name: (build, [IMAGES]) for name, build in LOCAL.items()} | {
    "1D": (
        lambda: chain(
            layers.Conv1D(4, 3, padding="causal", dilation_rate=4),
            layers.MaxPooling1D(),
            layers.UpSampling1D(),
            layers.Conv1DTranspose(2, 3, 2),
        ),
        [(2, 201, 2)],
    ),
    "3D": (
        lambda: chain(
            layers.Conv3D(2, 3, padding="same"),
            layers.MaxPooling3D(),
            layers.UpSampling3D(),
            layers.Conv3DTranspose(1, 2, 2),
        ),
        [(1, 17, 20, 15, 1)],
    ),
    "several inputs": (
        lambda: (
            lambda x, half, style: tf.nn.avg_pool(x, 3, 2, "SAME") * half + style[:, None, None]
        ),
        [IMAGES, (2, 23, 19, 1), (2, 3)],
    ),
}


def tiler_for(function, shapes, **options):
    """Also returns random inputs, and the function's result for them."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    inputs = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
    specs = [tf.TensorSpec([None, *shape[1:]]) for shape in shapes]
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    return Tiler(traced, shapes, **options), inputs, traced(*inputs)


def assert_same(result, expected):
    tf.nest.assert_same_structure(result, expected)
    for ours, theirs in zip(*map(tf.nest.flatten, (result, expected)), strict=True):
        if theirs is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=3e-5)


def some_tiles(tiler):
    shapes = list(tile_shapes(tiler.tileable.axes))
    return [shapes[len(shapes) // 3], shapes[2 * len(shapes) // 3], shapes[-1]] if shapes else []


@pytest.mark.parametrize("case", CASES)
def test_tiles_give_the_whole_result(case):
    build, shapes = CASES[case]
    tiler, inputs, expected = tiler_for(build(), shapes)
    tiles = some_tiles(tiler)

    assert tiler.tileable.obstacle is None
    assert tiles[-1][0] == 1
    assert all(tile < whole for tile, whole in zip(tiles[-1][1:-1], shapes[0][1:-1], strict=True))
    for tile in tiles[:2] if math.prod(tiles[-1][:-1]) < 50 else tiles[1:]:
        assert_same(tiler(inputs, tile), expected)


def test_tiles_can_be_compiled():
    tiler, inputs, expected = tiler_for(LOCAL["nearest"](), [IMAGES], jit_compile=True)

    assert_same(tiler(inputs, some_tiles(tiler)[1]), expected)


def test_the_overlap_is_the_receptive_field():
    model = chain(conv(3), pool(), conv(3), conv(3), layers.UpSampling2D())
    axis = tiler_for(model, [(1, 64, 64, 1)])[0].tileable.axes[1]

    # 1 + 2 * 2 elements each way, which the pooling rounds up to 6.
    assert (axis.stride, axis.overlap) == (2, 12)


def sliding(size, stride, padding):
    kernel = np.linspace(0.5, 1, size, dtype="float32").reshape(size, 1, 1, 1)
    return lambda x: tf.nn.conv2d(x, kernel / size, [stride, 1], padding)


def spreading(size, stride, spare):
    kernel = np.linspace(0.5, 1, size, dtype="float32").reshape(size, 1, 1, 1)
    return lambda x: tf.nn.conv2d_transpose(
        x, kernel, [1, x.shape[1] * stride - spare % stride, 1, 1], [stride, 1]
    )


def resizing(factor, extra, method):
    return lambda x: tf.image.resize(x, [int(x.shape[1] * factor) + extra, 1], method)


def padding(before, after, mode):
    return lambda x: tf.pad(x, [[0, 0], [before, after], [0, 0], [0, 0]], mode)


def cropping(before, after, stride):
    return lambda x: x[:, before : -1 - after : stride]


small, sizes, strides = st.integers(0, 3), st.integers(1, 5), st.integers(1, 3)
STEPS = st.one_of(
    st.builds(sliding, sizes, strides, st.sampled_from(["SAME", "VALID"])),
    st.builds(spreading, sizes, strides, small),
    st.builds(
        resizing,
        st.sampled_from([0.5, 2, 3]),
        st.integers(-1, 1),
        st.sampled_from(["nearest", "bilinear"]),
    ),
    st.builds(padding, small, small, st.sampled_from(["CONSTANT", "REFLECT", "SYMMETRIC"])),
    st.builds(cropping, small, small, strides),
)


@settings(max_examples=15)
@given(st.lists(STEPS, min_size=1, max_size=4), st.integers(500, 520))
def test_any_chain_of_local_operations(steps, length):
    shape, function = (1, length, 1, 1), chain(*steps)
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape))
    x = tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)
    tiler = Tiler(traced, [shape])

    for tile in some_tiles(tiler)[:2]:
        np.testing.assert_allclose(tiler([x], tile), traced(x), atol=2e-3)


@settings(max_examples=8)
@given(st.lists(STEPS, max_size=3), st.integers(2, 6), st.integers(500, 520))
def test_any_chain_after_a_coarse_level(steps, stride, length):
    coarse = sliding(2, stride, "SAME"), sliding(9, 1, "SAME"), spreading(stride, stride, 0)
    shape, function = (1, length, 1, 1), chain(*coarse, *[sliding(2, 1, "SAME")] * 4, *steps)
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape))
    x = tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)
    tiler = Tiler(traced, [shape])

    for tile in some_tiles(tiler)[:2]:
        np.testing.assert_allclose(tiler([x], tile), traced(x), atol=2e-3)


def two_levels(up, *last):
    return chain(with_skip(chain(pool(), with_skip(chain(pool(), conv(3)), up)), up), *last)


def supervised_at_two_levels():
    encoder = chain(pool(pool_size=4), conv(5), layers.UpSampling2D(), conv(3))
    decoder = chain(layers.UpSampling2D(), conv(3), conv(1))
    return chain(encoder, lambda x: (x, decoder(x)))


def guided():
    coarse, fine = chain(pool(pool_size=4), conv(5), layers.UpSampling2D(4)), conv(3)
    return lambda x, guide: fine(coarse(x) * guide)


SCANS = (1, 101, 86, 3)
CROPPED = {
    "nearest": (lambda: two_levels(cropped(layers.UpSampling2D())), [SCANS]),
    "resized": (lambda: two_levels(tf.image.resize), [SCANS]),
    "normalised and dilated": (
        lambda: two_levels(tf.image.resize, layers.LayerNormalization(), conv(2, dilation_rate=2)),
        [SCANS],
    ),
    "an output at each level": (supervised_at_two_levels, [SCANS]),
    "an input to the decoder": (guided, [(1, 80, 72, 3), (1, 80, 72, 1)]),
    "3D": (
        lambda: chain(
            layers.MaxPooling3D(),
            layers.Conv3D(2, 5, padding="same"),
            layers.UpSampling3D(),
            layers.Conv3D(4, 2, padding="same"),
        ),
        [(1, 25, 28, 23, 1)],
    ),
}


@pytest.mark.parametrize(
    ("case", "jit_compile"), [*((case, False) for case in CROPPED), ("nearest", True)]
)
def test_a_decoder_runs_on_a_crop_of_each_tile(case, jit_compile):
    build, shapes = CROPPED[case]
    tiler, inputs, expected = tiler_for(build(), shapes, jit_compile=jit_compile)
    tiles = list(tile_shapes(tiler.tileable.axes))

    assert all(min(axis.crop) > 0 for axis in tiler.tileable.axes[1:-1])
    for tile in (tiles[0], tiles[len(tiles) // 2]):
        assert_same(tiler(inputs, tile), expected)


def test_a_light_decoder_is_not_worth_a_crop():
    encoder = chain(conv(3), conv(3), pool(pool_size=4), conv(5), layers.Conv2D(1, 1))
    tiler = tiler_for(chain(encoder, layers.UpSampling2D(4), tf.sigmoid), [SCANS])[0]

    assert not any(tiler.tileable.axes[1].crop)


def counting():
    calls = tf.Variable(0.0)
    return lambda x: x * calls.assign_add(1)


NOT_LOCAL = {
    "Mean": lambda: lambda x: x * tf.reduce_mean(x, [1, 2], keepdims=True),
    "MatMul": lambda: chain(layers.Flatten(), layers.Dense(2)),
    "AvgPool": lambda: layers.AveragePooling2D((45, 38)),
    "AddV2": lambda: lambda x: x + np.arange(45, dtype="float32")[:, None, None],
    "ReverseV2": lambda: lambda x: x[:, :, :] + tf.reverse(x, [1]),
    "Cumsum": lambda: lambda x: tf.cumsum(x, 1),
    "ConcatV2": lambda: lambda x: tf.concat([x, x], 1),
    "StridedSlice": lambda: lambda x: x - x[:, :1],
    "RandomUniform": lambda: lambda x: x * tf.random.uniform([3]),
    "AssignAddVariableOp": counting,
    "FusedBatchNormV3": lambda: lambda x: tf.compat.v1.nn.fused_batch_norm(x, *[tf.ones(3)] * 2)[0],
    "ResizeBicubic": lambda: lambda x: tf.image.resize(x, [89, 77], "bicubic"),
}


@pytest.mark.parametrize("operation", NOT_LOCAL)
def test_what_is_not_local_is_named_and_stays_whole(operation):
    axes, obstacle = tiler_for(NOT_LOCAL[operation](), [IMAGES])[0].tileable

    assert f"({operation}) is not local along axis 1" in obstacle
    assert all(tile[1] == IMAGES[1] for tile in tile_shapes(axes))


def test_an_axis_that_is_local_is_cut_although_another_is_not():
    tiler, inputs, expected = tiler_for(chain(conv(3), lambda x: tf.cumsum(x, 1)), [IMAGES])
    tile = some_tiles(tiler)[1]

    assert tile[1] == IMAGES[1] and tile[2] < IMAGES[2]
    assert_same(tiler(inputs, tile), expected)
