"""Models that are larger than the GPU: built, trained, saved and loaded in the usual way."""

import gc
from contextlib import suppress

import numpy as np
import pytest

import oomguard
from tests.support.isolation import isolated
from tests.support.machine import error_of
from tests.support.simulated_gpu import bytes_to_device

pytestmark = pytest.mark.slow


def train_and_load(name, limit, folder):
    oomguard.configure(memory_limit=limit)
    import tensorflow as tf

    from tests.support import jobs, large

    job = large.JOBS[name]()
    x = job.data()["x"]
    with tf.device("CPU"):
        reference, initial = job.plain(), job.initial_weights()
        expected = reference.model(x).numpy()
    model = job.model()
    starts_alike = np.array_equal(jobs.flat(model.trainable_weights), initial)
    counts = []
    watcher = jobs.keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: counts.append(bytes_to_device())
    )
    report = oomguard.fit(
        model,
        **job.arguments(),
        callbacks=[watcher],
        validation_data=(x, expected),
    ).report
    distance = jobs.distance(jobs.flat(model.trainable_weights), reference.weights, initial)
    state = jobs.all_state(model)
    model.save(path := str(folder / "model.keras"))
    del model
    gc.collect()

    loaded = jobs.keras.models.load_model(path)
    np.testing.assert_array_equal(jobs.all_state(loaded)[: len(initial)], state[: len(initial)])
    np.testing.assert_allclose(oomguard.predict(loaded, x, verbose=0), expected, atol=1e-3)
    return starts_alike, distance, report, (counts[1] - counts[0]) / 2**20 / large.MIB_OF_WEIGHTS


def build_plainly(name, mib):
    import tensorflow as tf

    from tests.support import large

    limit = tf.config.LogicalDeviceConfiguration(memory_limit=mib)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], [limit])
    return error_of(large.JOBS[name]().model)


@pytest.mark.parametrize(
    ("name", "mib", "crossings"), [("flattened", 16, 6), ("table", 16, 3), ("layers", 8, 6)]
)
def test_a_model_trains_in_a_part_of_its_weights(name, mib, crossings, one_gpu, tmp_path):
    starts_alike, distance, report, moved = isolated(
        train_and_load, name, f"{mib}MiB", tmp_path, env=one_gpu.env
    )

    assert starts_alike and distance < 1e-3
    assert report.exact and not report.failed_allocations
    assert "stream" in [event.action for event in report.events]
    # A weight crosses for each pass. For the update it does so with its gradient and two slots.
    # A sparse gradient's few rows cross with each chunk.
    assert moved < crossings * 1.05


def job_that_fills_the_gpu():
    oomguard.configure(memory_limit="38MiB")
    import tensorflow as tf

    from tests.support import jobs, large

    def running_sum(x):
        """Nothing can cut it, so the step needs more than the weights leave."""
        sums = tf.cumsum(tf.tile(tf.reshape(x, [-1]), [2]))
        return x + 1e-6 * tf.reshape(sums[::2], tf.shape(x))

    return large.JOBS["layers"](samples=1024, last=jobs.layers.Lambda(running_sum))


def train_a_model_that_fills_the_gpu():
    job = job_that_fills_the_gpu()
    import tensorflow as tf

    from tests.support import jobs

    with tf.device("CPU"):
        reference, initial = job.plain(), job.initial_weights()
        expected = reference.model(job.data()["x"][:2]).numpy()
    model, x = job.model(), job.data()["x"][:2]
    model.predict(x, verbose=0)
    devices = {str(it.value.device if jobs.KERAS3 else it.device)[-5:] for it in model.weights}
    report = oomguard.fit(model, **job.arguments()).report

    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-3)
    return devices, jobs.distance(jobs.flat(model.weights), reference.weights, initial), report


def test_as_few_weights_leave_as_need_to_and_plain_keras_still_predicts(one_gpu):
    devices, distance, report = isolated(train_a_model_that_fills_the_gpu, env=one_gpu.env)

    assert devices == {"GPU:0"} and distance < 1e-3
    assert 0 < report.plan.offload.weight_bytes <= 16 * 2**20


def use_earlier_traces_after_weights_have_left(way):
    """Returns the errors of Keras' own `predict` and `evaluate`, and the bytes that have left."""
    job, errors, report = job_that_fills_the_gpu(), [], oomguard.Report()
    from tests.support.jobs import keras

    model, x, y = job.model(), job.data()["x"], job.data()["y"]

    def use():
        errors.append(error_of(lambda: model.predict(x[:2], verbose=0)))
        errors.append(error_of(lambda: model.evaluate(x[:2], y[:2], verbose=0)))

    def interrupt(epoch, logs):
        use()
        raise KeyboardInterrupt

    use()
    if way == "on_batch":
        oomguard.train_on_batch(model, x[:512], y[:512], report=report)
    else:
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
        with suppress(KeyboardInterrupt):
            oomguard.fit(model, **job.arguments(), callbacks=callbacks, report=report)
    use()
    return errors, report.plan.offload.weight_bytes


@pytest.mark.any_version
@pytest.mark.parametrize("way", ["interrupted", pytest.param("on_batch", marks=pytest.mark.sweep)])
def test_keras_own_functions_work_as_soon_as_weights_have_left(way, one_gpu):
    errors, streamed = isolated(use_earlier_traces_after_weights_have_left, way, env=one_gpu.env)

    assert streamed and not any(errors)


def build_with_mixed_precision():
    """Some kernels stay on the host, and one starts there and then comes to the GPU."""
    oomguard.configure(memory_limit="10MiB")
    import tensorflow as tf

    from tests.support.jobs import keras, layers

    def weights():
        keras.utils.set_random_seed(0)
        stack = [keras.Input((1792,)), layers.Dense(512), layers.Dense(512), layers.Dense(8192)]
        return keras.Sequential(stack).get_weights()

    with tf.device("CPU"):
        expected = weights()
    keras.mixed_precision.set_global_policy("mixed_float16")
    return all(map(np.array_equal, weights(), expected))


def test_weights_with_mixed_precision_are_built_whole(one_gpu):
    assert isolated(build_with_mixed_precision, env=one_gpu.env)


def build_a_layer_of_a_quarter_of_the_limit():
    oomguard.configure(memory_limit="160MiB")
    from oomguard._compat.keras.optimizers import raw
    from tests.support.jobs import keras, layers

    return raw(keras.Sequential([keras.Input((3200,)), layers.Dense(3200)]).weights[0]).device


@pytest.mark.any_version
def test_an_initialiser_that_fits_the_limit_fits_a_growing_pool(one_gpu):
    assert "GPU" in isolated(build_a_layer_of_a_quarter_of_the_limit, env=one_gpu.env)


def train_on_labels_larger_than_the_gpu():
    oomguard.configure(memory_limit="6MiB")
    import tensorflow as tf

    from tests.execution.chunking.test_recovery import ONE_HOT

    with tf.device("CPU"):
        reference = ONE_HOT.plain()
    before, run = bytes_to_device(), ONE_HOT.guarded()
    return ONE_HOT.distance(run, reference), run.report, (bytes_to_device() - before) / 2**20


def test_only_slices_of_one_hot_labels_cross(one_gpu):
    distance, report, mib = isolated(train_on_labels_larger_than_the_gpu, env=one_gpu.env)

    assert distance < 1e-3 and report.plan.chunks and not report.failed_allocations
    assert mib < 2 * 2 * 7.7  # There are two batches, and their labels do not cross twice.


def test_plain_keras_cannot_even_build_it(one_gpu):
    assert "OOM" in str(isolated(build_plainly, "layers", 8, env=one_gpu.env))
