"""Training through real out-of-memory errors on a GPU. Each run is compared with one on the CPU."""

import numpy as np
import pytest

import oomguard
from tests.support.machine import Machine, error_of

slow = pytest.mark.slow

# How a copy to a full GPU fails: for an eager operation, and inside a graph.
FAILED_COPY = {True: "Dst tensor is not initialized", False: "unable to allocate output tensor"}
FEATURES = 2**14
SAMPLES_PER_MIB = 16


def linear_job(data, eagerly=False, **options):
    """Returns the job, and its reference run. The inputs are all that takes memory."""
    import tensorflow as tf

    from tests.support import jobs

    tf.config.experimental.enable_tensor_float_32_execution(False)

    def build():
        model = jobs.keras.Sequential([jobs.keras.Input((FEATURES,)), jobs.layers.Dense(2)])
        optimizer = jobs.keras.optimizers.SGD(1e-3)
        return jobs.compiled(model, optimizer, "mse", metrics=None, run_eagerly=eagerly)

    job = jobs.Job(build, data, {"epochs": 1, **options})
    with tf.device("CPU"):
        return job, job.plain()


def samples(mib):
    x = np.random.default_rng(0).random((mib * SAMPLES_PER_MIB, FEATURES), "float32") - 0.5
    return x, x[:, :2].copy()


def dataset(x, y, sizes):
    import tensorflow as tf

    specs = tf.TensorSpec((None, FEATURES)), tf.TensorSpec((None, 2))
    batches = tf.data.Dataset.from_generator(
        lambda: ((x[:size], y[:size]) for size in sizes), output_signature=specs
    )
    return batches.apply(tf.data.experimental.assert_cardinality(len(sizes)))


def train_on_more_than_the_limit(scale, as_arrays, eagerly=False):
    oomguard.configure(memory_limit=f"{64 * scale}MiB")
    x, y = samples(80 * scale)
    if as_arrays:
        job, reference = linear_job(lambda: {"x": x, "y": y}, batch_size=128, shuffle=False)
    else:
        job, reference = linear_job(lambda: {"x": dataset(x, y, [len(x)])}, eagerly)
    run = job.guarded(oomguard.Policy(plan_ahead=as_arrays))
    return error_of(job.plain), run.report, job.distance(run, reference)


@slow
@pytest.mark.parametrize("eagerly", [True, False], ids=["dst-tensor", "in-a-graph"])
@pytest.mark.any_version
def test_a_batch_that_cannot_be_copied_to_the_gpu_is_split(one_gpu, eagerly):
    unguarded_error, report, distance = one_gpu.run(
        train_on_more_than_the_limit, one_gpu.scale, False, eagerly
    )

    assert FAILED_COPY[eagerly] in unguarded_error
    assert report.failed_allocations >= 1
    assert "split" in [event.action for event in report.events]
    assert distance < 1e-3


@slow
@pytest.mark.any_version
def test_arrays_larger_than_the_gpu_train_at_the_same_batch_size(one_gpu):
    unguarded_error, report, distance = one_gpu.run(
        train_on_more_than_the_limit, one_gpu.scale, True
    )

    assert "Dst tensor is not initialized" in unguarded_error
    assert report.failed_allocations == 0
    assert not {"plan", "split"} & {event.action for event in report.events}
    assert distance < 1e-3


def train_while_a_neighbour_comes_and_goes(scale):
    oomguard.configure()
    from tests.support.jobs import on_batch

    # The first batches are small, so the pool has yet to grow when the neighbour comes.
    x, y = samples(80 * scale)
    job, reference = linear_job(lambda: {"x": dataset(x, y, [16] * 2 + [len(x)] * 6)})
    neighbours = []

    def arrive():
        neighbours.append(Machine().neighbour(0, leaving_mib=64 * scale))

    unguarded_error = error_of(lambda: job.plain(callbacks=[on_batch(1, arrive)]))
    neighbours.pop().leave()
    run = job.guarded(callbacks=[on_batch(1, arrive), on_batch(4, lambda: neighbours[0].leave())])
    return unguarded_error, run.report, job.distance(run, reference)


@slow
@pytest.mark.any_version
def test_micro_batches_shrink_for_a_neighbour_and_grow_back_when_it_leaves(one_gpu):
    unguarded_error, report, distance = one_gpu.run(
        train_while_a_neighbour_comes_and_goes, one_gpu.scale
    )

    assert FAILED_COPY[False] in unguarded_error
    actions = [e.action for e in report.events if e.action in ("plan", "split", "grow")]
    assert actions[0] != "grow" and actions[-1] == "grow"
    assert distance < 1e-3


def train_a_convnet(scale, jit_compile):
    oomguard.configure(memory_limit=f"{48 * scale}MiB")
    import tensorflow as tf

    from tests.support import jobs

    tf.config.experimental.enable_tensor_float_32_execution(False)
    count = 256 * scale  # the first layer's output takes 32 MiB for each unit of scale
    x = np.random.default_rng(0).random((count, 32, 32, 1), "float32")
    y = np.arange(count) % 3

    def build():
        inputs = jobs.keras.Input(x.shape[1:])
        features = jobs.layers.Conv2D(32, 3, padding="same", activation="tanh")(inputs)
        features = jobs.layers.Conv2D(4, 1, activation="tanh")(features)
        outputs = jobs.layers.Dense(3, activation="softmax")(jobs.layers.Flatten()(features))
        return jobs.compiled(jobs.keras.Model(inputs, outputs), jit_compile=jit_compile)

    job = jobs.Job(build, lambda: {"x": x, "y": y, "batch_size": count, "shuffle": False})
    # The whole batch does not fit, so two micro-batch sizes are compared with each other.
    planned, recovered = job.guarded(oomguard.Policy(headroom=0.8)), job.guarded(jobs.REACTIVE)
    return planned.report, recovered.report, job.distance(recovered, planned)


@slow
@pytest.mark.parametrize("jit_compile", [False, True], ids=["cudnn", "xla"])
def test_a_convnet_recovers_from_a_failed_step(convolution_device, jit_compile):
    planned, recovered, distance = convolution_device.run(
        train_a_convnet, convolution_device.scale, jit_compile
    )

    assert recovered.failed_allocations >= 1
    assert planned.micro_batch_size < recovered.micro_batch_size
    assert distance < 1e-3
