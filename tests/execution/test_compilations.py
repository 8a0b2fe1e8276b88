"""Under XLA, a rewritten step compiles nothing after its first batches, as in plain Keras."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import memory
from tests.support.isolation import isolated
from tests.support.jobs import KERAS3, Job, codes, compiled, keras, layers

pytestmark = [pytest.mark.slow, pytest.mark.any_version]

BATCH, LENGTH, STEPS = 32, 128, 6


def masked_loss(truth, predicted):
    return tf.reduce_mean(tf.boolean_mask(tf.square(truth - predicted), truth > 0))


def dropping(x):
    return layers.Dropout(0.1)(layers.Dense(512, "tanh")(x))


def normalising(x):
    for _ in range(4):
        x = layers.Dropout(0.1)(layers.BatchNormalization()(layers.Dense(128, "tanh")(x)))
    return x


def selecting(x):
    """Most of its work is on the rows that a mask selects, so the cuts fall among those."""
    x = layers.BatchNormalization()(layers.Dense(128, "tanh")(x))
    return OnSelectedRows()(x)


class OnSelectedRows(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(128, 128))

    def call(self, x):
        positions = tf.where(x[..., 0] > 0)
        rows = tf.gather_nd(x, positions)
        for _ in range(6):
            rows = tf.tanh(rows @ self.kernel)
        return tf.scatter_nd(positions, rows, tf.shape(x, tf.int64))


def recurring(x):
    for _ in range(4):
        x = layers.BatchNormalization()(layers.GRU(48, return_sequences=True)(x))
    return x


def train(body, mib, folder):
    """Returns the compilations by the end of each step, the distance, and the report."""

    def build():
        inputs = keras.Input((LENGTH, 4))
        model = keras.Model(inputs, layers.Dense(1)(globals()[body](inputs)))
        return compiled(
            model, keras.optimizers.SGD(1e-3), masked_loss, metrics=None, jit_compile=True
        )

    pool, counts = memory.Pool(), []
    x = np.random.default_rng(0).normal(size=(STEPS * BATCH, LENGTH, 4)).astype("float32")
    data = {"x": x, "y": x[..., :1], "batch_size": BATCH, "shuffle": False, "epochs": 1}
    job = Job(build, lambda: data)
    counting = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: counts.append(
            len(list(folder.glob("*before_opt*.txt")))
        )
    )
    reference = job.plain()
    with pool.leaving(mib, for_data=2):
        run = job.guarded(callbacks=[counting])
    return counts, job.distance(run, reference), run.report


@pytest.mark.parametrize(
    ("body", "mib", "remedy"),
    [
        ("dropping", 8, "planned-split"),
        ("normalising", 14, "planned-recompute"),
        ("selecting", 16, "planned-recompute"),
        pytest.param("recurring", 14, "planned-chunk", marks=pytest.mark.sweep),
    ],
)
def test_with_dropout_and_a_loss_that_selects_rows(body, mib, remedy, tmp_path):
    env = {**memory.CAPPED_CPU, "XLA_FLAGS": f"--xla_dump_to={tmp_path}"}
    counts, distance, report = isolated(train, body, mib, tmp_path, env=env)

    assert counts[2] == counts[-1] > 1, (counts, report.events)
    if KERAS3 or body not in ("dropping", "normalising"):
        assert distance < 1e-3 and report.exact
    else:  # Under XLA, Keras 2 ignores dropout's seed, so even two plain runs differ.
        assert set(codes(report.caveats)) <= {"random-draws"}
    assert not report.failed_allocations
    remedies = [code for code in codes(report.events) if code != "random-draws"]
    assert remedies and all(code.startswith(remedy) for code in remedies)
