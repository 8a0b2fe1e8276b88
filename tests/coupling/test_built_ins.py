"""Every layer, loss, metric and regularizer of Keras gives the whole batch's result when split."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

from tests.support.jobs import KERAS3, keras, layers
from tests.support.partitioned import SAMPLES, checked_partition, growing, model_of

pytestmark = pytest.mark.sweep

# A value for each argument that some class requires, or without which it would do nothing.
ARGUMENTS = {
    **dict.fromkeys(["units", "filters", "n", "num_heads", "key_dim", "head_dim"], 4),
    **dict.fromkeys(["num_query_heads", "num_key_value_heads", "groups", "kernel_size"], 2),
    **dict.fromkeys(["pool_size", "output_size", "output_dim", "num_classes"], 3),
    **dict.fromkeys(["input_dim", "num_bins", "num_tokens", "height", "width"], 5),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor", "scale"], 0.3),
    **dict.fromkeys(["precision", "recall", "sensitivity", "specificity"], 0.5),
    "activation": "tanh",
    "target_class_ids": [0, 1],
    "dims": (2, 1),
    "target_shape": (-1,),
    "value_range": (0, 1),
}
SPECIAL = {
    "Bidirectional": lambda: {"layer": layers.GRU(4)},
    "CategoryEncoding": lambda: {"num_tokens": 5},
    "Cropping1D": lambda: {"cropping": 1},
    "Cropping2D": lambda: {"cropping": 1},
    "Discretization": lambda: {"bin_boundaries": [0.0, 1.0]},
    "Dot": lambda: {"axes": -1},
    "EinsumDense": lambda: {"equation": "ab,bc->ac", "output_shape": 4},
    "GroupNormalization": lambda: {"groups": 3},
    "IntegerLookup": lambda: {"vocabulary": [1, 2]},
    "Lambda": lambda: {"function": tf.tanh, "output_shape": (3,)},
    "MelSpectrogram": lambda: {"fft_length": 8, "sequence_stride": 4, "num_mel_bins": 2},
    "Pipeline": lambda: {"layers": [layers.Rescaling(2)]},
    "RandomPosterization": lambda: {"factor": 4},
    "RNN": lambda: {"cell": layers.StackedRNNCells([layers.GRUCell(4), layers.LSTMCell(4)])},
    "SpectralNormalization": lambda: {"layer": layers.Dense(4)},
    "STFTSpectrogram": lambda: {"frame_length": 4, "frame_step": 2, "fft_length": 4},
    "StringLookup": lambda: {"vocabulary": ["1", "2"]},
    "TextVectorization": lambda: {"vocabulary": ["1", "2"], "output_sequence_length": 3},
    "TimeDistributed": lambda: {"layer": layers.Dense(4)},
    "IoU": lambda: {"sparse_y_true": False, "sparse_y_pred": False},
    "MeanIoU": lambda: {"sparse_y_true": False, "sparse_y_pred": False},
    "MeanMetricWrapper": lambda: {"fn": keras.losses.huber},
    "MeanRelativeError": lambda: {"normalizer": np.full((SAMPLES, 3), 2.0)},
}
# Base classes, cells, wrappers of other frameworks, and what takes no batch of tensors.
LEFT_OUT = """
    AbstractRNNCell DenseFeatures FlaxLayer GRUCell InputLayer InputSpec JaxLayer Layer Loss
    LSTMCell MaxNumBoundingBoxes Mean MeanTensor Metric Reduction ReductionV2 Regularizer
    SimpleRNNCell StackedRNNCells Sum TFSMLayer TorchModuleWrapper Wrapper
"""
ON_INTEGERS = "CategoryEncoding Embedding HashedCrossing Hashing IntegerLookup ReversibleEmbedding"
SHAPES = [(6, 6, 3), (6, 3), (3,), (4, 4, 4, 3), (2, 3, 3, 3, 3), (16,), (16, 1)]


def classes_in(module):
    found = {it.__name__: it for it in vars(module).values() if inspect.isclass(it)}
    return [pytest.param(it, id=name) for name, it in found.items() if name not in LEFT_OUT.split()]


def instance_of(kind):
    parameters = inspect.signature(kind.__init__).parameters.values()
    required = {
        it.name: ARGUMENTS[it.name]
        for it in parameters
        if it.name in ARGUMENTS and (it.default is it.empty or it.name == "pool_size")
    }
    return kind(**required | SPECIAL.get(kind.__name__, dict)())


def around(kind):
    """Returns a model with the layer between trainable ones, and inputs that it takes."""
    name = kind.__name__
    is_text, is_integer = name in ("StringLookup", "TextVectorization"), name in ON_INTEGERS.split()
    errors = []
    for shape in [(1,)] if is_text or is_integer else SHAPES:
        x = np.abs(growing(*shape)) / 4
        x = (x * 4).astype("int64").clip(0, 4) if is_text or is_integer else x
        x = x.astype(str) if is_text else x
        for call in (
            lambda layer, it: layer(it),
            lambda layer, it: layer([it, it]),
            lambda layer, it: layer(it, it),
        ):

            def body(inputs, call=call, shape=shape):
                given = (
                    inputs if is_text or is_integer else layers.Dense(shape[-1], "sigmoid")(inputs)
                )
                flat = layers.Flatten()(call(instance_of(kind), given))
                return layers.Dense(2)(layers.Rescaling(1.0)(flat))

            try:
                model = model_of(shape, body, dtype="string" if is_text else x.dtype.name)
                tf.function(lambda it, model=model: model(it, training=True))(tf.constant(x))
            except Exception as error:  # Another shape, or another way to call it, may suit.
                errors.append(error)
            else:
                return model, x
    raise errors[0]


@pytest.fixture
def draws_from_variables():
    """Keras 2's layers otherwise draw in their kernels, and no two runs can be compared."""
    if not KERAS3:
        keras.backend.experimental.enable_tf_random_generator()
    yield
    if not KERAS3:
        keras.backend.experimental.disable_tf_random_generator()


@pytest.mark.parametrize("kind", classes_in(layers))
def test_layer(kind, record_property, draws_from_variables):
    if kind.__name__ in ("RandomHeight", "RandomWidth"):
        pytest.skip("the size of its output is random")
    if kind.__name__ in ("RandomContrast", "SpectralNormalization") and not KERAS3:
        pytest.skip("plain Keras 2 cannot train through it in a graph")
    if kind.__name__ == "Equalization":
        pytest.skip("Keras cannot put it inside a functional model")
    model, x = around(kind)
    partition, caveats = checked_partition(model, x, growing(2))

    record_property("passes", partition.model_passes)
    assert caveats == []


def classifier(**options):
    def body(inputs):
        return layers.Dense(3, "softmax")(layers.Dense(8, "tanh")(inputs))

    return model_of((4,), body, **options)


def labels_for(kind):
    classes = growing(3, seed=1).argmax(1)
    return classes if "Sparse" in kind.__name__ else np.eye(3, dtype="float32")[classes]


@pytest.mark.parametrize("kind", classes_in(keras.losses))
def test_loss(kind):
    x, y, weights = growing(4), labels_for(kind), np.abs(growing())
    model = classifier(loss=instance_of(kind))
    if kind.__name__ in ("Circle", "CategoricalGeneralizedCrossEntropy"):
        y = y.argmax(1)
    if kind.__name__ == "CTC":
        model = model_of((5, 4), layers.Dense(6), instance_of(kind))
        x, y = growing(5, 4), np.abs(growing(2, seed=1)).astype("int32") % 5 + 1

    assert checked_partition(model, x, y, weights)[1] == []


@pytest.mark.parametrize("kind", classes_in(keras.metrics))
def test_metric(kind):
    loss = "sparse_categorical_crossentropy" if "Sparse" in kind.__name__ else "mse"
    model = classifier(loss=loss, metrics=[instance_of(kind)])

    assert checked_partition(model, growing(4), labels_for(kind))[1] == []


@pytest.mark.parametrize("kind", classes_in(keras.regularizers))
def test_regularizer(kind):
    penalty = kind(0.1)
    # Keras 2 cannot apply the orthogonal one to a batch of unknown size.
    on_outputs = penalty if KERAS3 or "Orthogonal" not in kind.__name__ else None
    layer = layers.Dense(2, kernel_regularizer=penalty, activity_regularizer=on_outputs)

    assert checked_partition(model_of((4,), layer), growing(4), growing(2))[1] == []
