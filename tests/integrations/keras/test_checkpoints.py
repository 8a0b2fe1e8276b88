"""Resuming from a TensorFlow checkpoint, which restores each slot only once that is created."""

import gc

import pytest
import tensorflow as tf

import oomguard
from tests.execution.offload.test_training import deep, rows
from tests.support.jobs import Job, distance, flat, keras

JOB = Job(deep(keras.optimizers.Adam, depth=8), rows(batches=2), {"epochs": 1})


def fit_after_an_estimate(model, **arguments):
    oomguard.estimate(model, batch_size=8)
    return oomguard.fit(model, **arguments)


def checkpoint_of(model):
    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


@pytest.mark.parametrize("fit", [oomguard.fit, fit_after_an_estimate])
@pytest.mark.parametrize("mib", [60, 30])
def test_sizing_the_slots_leaves_their_values_for_the_real_ones(fit, mib, pool, tmp_path):
    original = JOB.plain(epochs=2).model
    path, start = checkpoint_of(original).write(str(tmp_path / "state")), flat(original.weights)
    original.fit(**JOB.arguments())
    expected, resumed = flat(original.weights), JOB.model()
    del original
    gc.collect()

    status = checkpoint_of(resumed).read(path)
    with pool.leaving(mib):
        report = fit(resumed, **JOB.arguments()).report

    status.assert_consumed()
    assert distance(flat(resumed.weights), expected, start) < 1e-3
    assert not report.failed_allocations
