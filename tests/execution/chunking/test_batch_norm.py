"""BatchNorm on a batch for which recomputation is not enough."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.jobs import Job, compiled, distance, flat, keras, layers

pytestmark = pytest.mark.slow

SIDE, WIDTH = 16, 16


def residual(layer, **options):
    def normalised(x):
        x = layer(use_bias=False)(x)
        return layers.Activation("tanh")(layers.BatchNormalization(momentum=0.5)(x))

    images = keras.Input((SIDE, SIDE, 1))
    x = normalised(images)
    for _ in range(2):
        x = layers.Add()([x, normalised(x)])
    classes = layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(x))
    return compiled(keras.Model(images, classes), **options)


def images(batch):
    """Their mean is large against their spread, and they grow brighter along the batch."""
    x = np.random.default_rng(0).normal(size=(2 * batch, SIDE, SIDE, 1)).astype("float32")
    x += np.linspace(5, 8, len(x), dtype="float32")[:, None, None, None]
    return {"x": x, "y": np.arange(len(x)) % 3, "batch_size": batch, "shuffle": False, "epochs": 1}


DENSE, CONVOLUTION = partial(layers.Dense, WIDTH), partial(layers.Conv2D, WIDTH, 3, padding="same")


# An activation takes 1 MiB for 64 samples, and a CPU's convolution needs 27 MiB of its own.
@pytest.mark.parametrize(
    ("layer", "xla", "batch", "mib"),
    [
        (DENSE, False, 601, 8),
        pytest.param(DENSE, True, 601, 8, marks=pytest.mark.sweep),
        pytest.param(CONVOLUTION, False, 1601, 48, marks=pytest.mark.sweep),
    ],
    ids=["dense", "xla", "convolution"],
)
def test_it_trains_with_the_whole_batchs_statistics(layer, xla, batch, mib, pool):
    job = Job(partial(residual, layer, jit_compile=xla), partial(images, batch))
    # Without XLA, a plain run's sums over so many rows leave it 2e-3 from a run in float64.
    reference = replace(job, build=partial(job.build, jit_compile=layer is DENSE)).plain()
    initial = flat(job.model().non_trainable_weights)
    with pool.leaving(mib, for_data=4):
        if layer is DENSE and not xla:  # The others can crash after a failed allocation.
            job.assert_plain_fails()
        run = job.guarded()

    job.assert_same(run, reference)
    statistics = (flat(it.model.non_trainable_weights) for it in (run, reference))
    assert distance(*statistics, initial) < 1e-3
    assert run.report.exact and not run.report.failed_allocations
    assert "of activations in host memory" in run.report.events[0].message
