import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from oomguard._images.scale import CannotDownscaleError, choose_scale, smaller_sizes

IMAGES = np.random.default_rng(0).random((2, 32, 48, 3), "float32")


def halved(*parts):
    data = tf.nest.map_structure(tf.constant, parts)
    return choose_scale(data, 0.5, 0.5, lambda scale: None).apply(data)


@given(st.tuples(*[st.integers(8, 4000)] * 2), st.floats(0.01, 0.97), st.floats(0.01, 1))
def test_sizes_stay_between_min_scale_and_the_original(original, factor, min_scale):
    for size in smaller_sizes(original, factor, min_scale):
        assert size != original
        for side, full in zip(size, original, strict=True):
            assert full * min_scale - 1e-6 <= side <= full


def test_only_images_and_their_labels_shrink():
    tokens, classes = np.ones((2, 32), "int32"), np.array([3, 7])
    masks = np.random.default_rng(0).choice([0, 5], (2, 32, 48))
    x, y = halved({"image": IMAGES, "tokens": tokens}, (masks, IMAGES, classes))

    assert x["image"].shape == (2, 16, 24, 3)
    np.testing.assert_array_equal(x["tokens"], tokens)
    np.testing.assert_array_equal(y[0], masks[:, 1::2, 1::2])
    np.testing.assert_array_equal(y[1], x["image"])
    np.testing.assert_array_equal(y[2], classes)


def test_labels_at_another_resolution_keep_their_ratio():
    _, y = halved(IMAGES, np.repeat(np.repeat(IMAGES, 2, 1), 2, 2))

    assert y.shape == (2, 32, 48, 3)


def test_bytes_stay_bytes():
    (x,) = halved(np.full((2, 32, 48, 3), 200, "uint8"))

    assert (x.dtype, np.unique(x).tolist()) == (tf.uint8, [200])


@pytest.mark.parametrize(
    "data",
    [
        (np.ones((2, 32, 32), "int32"),),
        (np.ones((2, 32, 32, 3), "int32"),),
        (np.ones((2, 32, 32), "float32"),),
        (IMAGES, np.full((2, 4), 20)),
        (IMAGES, np.full((2, 10), 20.0)),
        (IMAGES, np.ones((2, 7, 4))),
        (IMAGES, np.ones((2, 4, 6, 5))),
        ((IMAGES, np.ones((2, 7, 4))),),
    ],
    ids=["tokens", "token-grid", "series", "box", "keypoints", "boxes", "detector", "input-boxes"],
)
def test_refuses_when_unsure(data):
    with pytest.raises(CannotDownscaleError):
        halved(*data)
