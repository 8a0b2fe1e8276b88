"""Sessions and Estimators on simulated GPUs that are busy, limited or too small."""

import importlib.util
import tempfile

import pytest

import oomguard
from tests.support.machine import error_of, taken_from
from tests.support.simulated_gpu import SimulatedMachine, uuid_of

pytestmark = pytest.mark.slow
needs_estimator = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_estimator"), reason="ends with TensorFlow 2.15"
)

MIB = 2**20


def config_with(fraction):
    import tensorflow as tf

    v1 = tf.compat.v1
    return v1.ConfigProto(gpu_options=v1.GPUOptions(per_process_gpu_memory_fraction=fraction))


def build_weights(mib):
    import tensorflow as tf

    with tf.device("/gpu:0"):
        return tf.compat.v1.get_variable(
            "dense/kernel", [mib, MIB // 4], initializer=tf.compat.v1.zeros_initializer()
        )


def outcome_of(action):
    try:
        return action()
    except oomguard.OutOfMemoryError as error:
        return error.diagnosis, error.__cause__


def initialise_guarded_then_unguarded(mib, fraction=0):
    import tensorflow as tf

    tf.compat.v1.disable_eager_execution()
    weights, config = build_weights(mib), config_with(fraction)
    diagnosis, cause = outcome_of(lambda: oomguard.session(config=config))
    taken = taken_from(uuid_of(0))
    config.allow_soft_placement = True
    unguarded = error_of(lambda: tf.compat.v1.Session(config=config).run(weights.initializer))
    return diagnosis, cause, taken, unguarded


@pytest.mark.parametrize("free", [300, 1000], ids=["full", "enough for a smaller model"])
@pytest.mark.any_version
def test_a_busy_gpu_stops_a_session_and_its_process_is_named(tmp_path, free):
    machine = SimulatedMachine(tmp_path, 4096, fails_fast=True)
    with machine.neighbour(0, leaving_mib=free) as neighbour:
        diagnosis, cause, taken, unguarded = machine.run(initialise_guarded_then_unguarded, 1200)

    assert diagnosis.cause == "gpu-busy" and f"pid {neighbour.pid} " in str(diagnosis)
    assert cause is None and taken == neighbour.holds and "OOM when allocating" in unguarded


def initialise(mib, fraction=0):
    import tensorflow as tf

    tf.compat.v1.disable_eager_execution()
    weights = build_weights(mib)
    with oomguard.session(config=config_with(fraction)) as session:
        session.run(weights.initializer)
        return [(gpu.total - gpu.free) // MIB for gpu in oomguard.status().gpus]


@pytest.mark.any_version
def test_a_session_takes_the_free_gpu_and_only_as_much_as_it_needs(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096, 4096)
    with machine.neighbour(0, leaving_mib=300) as neighbour:
        busy, free = machine.run(initialise, 100)
    assert busy == neighbour.holds // MIB and 100 <= free < 300


@pytest.mark.any_version
def test_a_fraction_that_is_too_low_is_blamed_and_the_limit_offered_works(tmp_path):
    machine = SimulatedMachine(tmp_path, 2048)
    diagnosis, cause, taken, unguarded = machine.run(initialise_guarded_then_unguarded, 450, 0.2)

    assert diagnosis.cause == "limit-too-low" and "The limit that was set is 410" in str(diagnosis)
    assert "variables alone exceed the limit" in str(diagnosis)
    assert cause is None and taken == 0 and "OOM when allocating" in unguarded
    assert 'memory_limit="500MiB"' in str(diagnosis)
    assert 450 <= machine.run(initialise, 450, 500 / 2048)[0] <= 500


@pytest.mark.any_version
def test_a_model_too_large_for_the_gpu_is_not_blamed_on_a_fraction_or_a_neighbour(tmp_path):
    machine = SimulatedMachine(tmp_path, 1024, fails_fast=True)
    with machine.neighbour(0, leaving_mib=800):
        diagnosis, cause, _, unguarded = machine.run(initialise_guarded_then_unguarded, 1024, 0.5)

    assert diagnosis.cause == "model-too-large" and "dense (1 GiB)" in str(diagnosis)
    assert cause is None and "OOM when allocating" in unguarded


def estimator_with(mib, config=None):
    import tensorflow as tf

    def model_fn(features, labels, mode):
        loss = build_weights(mib)[0, 0] + features
        step = tf.compat.v1.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    quick = {"save_checkpoints_secs": None, "save_summary_steps": 0}
    run_config = tf.estimator.RunConfig(tempfile.mkdtemp(), session_config=config, **quick)
    return tf.estimator.Estimator(model_fn, config=run_config)


def one_number():
    import tensorflow as tf

    return tf.data.Dataset.from_tensors(1.0)


def train_and_probe(guarded, memory_limit, fraction):
    """Returns what the GPU has given during training, and how asking for 600 MiB then ends."""
    if memory_limit:
        oomguard.configure(memory_limit=memory_limit)
    import tensorflow as tf

    class Probe(tf.compat.v1.train.SessionRunHook):
        def begin(self):
            self.size = tf.compat.v1.placeholder(tf.int32, [1])
            with tf.device("/gpu:0"):
                self.fill = tf.fill(self.size, 1.0)

        def end(self, session):
            self.taken = taken_from(uuid_of(0)) // MIB
            self.error = error_of(lambda: session.run(self.fill, {self.size: [150 * MIB]}))

    config = config_with(fraction)
    config.allow_soft_placement = not guarded
    train = oomguard.train if guarded else tf.estimator.Estimator.train
    train(estimator_with(20, config), one_number, [probe := Probe()])
    return probe.taken, probe.error


@needs_estimator
@pytest.mark.parametrize(("limit", "fraction"), [("512MiB", 0), (None, 0.125)])
def test_the_limit_and_growth_are_in_force_under_an_estimator(tmp_path, limit, fraction):
    machine = SimulatedMachine(tmp_path, 4096)
    taken, error = machine.run(train_and_probe, True, limit, fraction, TMPDIR=str(tmp_path))
    assert 20 <= taken < 100 and "OOM when allocating" in error


@needs_estimator
def test_an_unguarded_estimator_loses_its_fraction(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096)
    taken, error = machine.run(train_and_probe, False, None, 0.125, TMPDIR=str(tmp_path))
    assert taken > 3000 and error is None


def train_after_tensorflow_has_started():
    import tensorflow as tf

    tf.constant(0)  # as building a Keras model for `model_to_estimator` does
    return oomguard.train(estimator_with(20, config_with(0.25)), one_number)


@needs_estimator
def test_a_fraction_that_comes_too_late_is_not_lost_in_silence(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096)
    report = machine.run(train_after_tensorflow_has_started, TMPDIR=str(tmp_path))
    assert [event.action for event in report.events] == ["advice", "advice"]
    assert "took nearly all" in str(report) and "fraction=0.25 has no effect" in str(report)


def train_too_large(mib, fraction):
    estimator = estimator_with(mib, config_with(fraction))
    diagnosis, cause = outcome_of(lambda: oomguard.train(estimator, one_number))
    return diagnosis, cause, taken_from(uuid_of(0))


@needs_estimator
@pytest.mark.parametrize(
    ("free", "mib", "fraction", "cause"),
    [(1000, 1200, 0, "gpu-busy"), (4000, 1200, 0.2, "limit-too-low")],
)
def test_an_estimator_stops_before_allocating(tmp_path, free, mib, fraction, cause):
    machine = SimulatedMachine(tmp_path, 4096)
    with machine.neighbour(0, leaving_mib=free) as neighbour:
        diagnosis, error, taken = machine.run(train_too_large, mib, fraction, TMPDIR=str(tmp_path))
    assert diagnosis.cause == cause and error is None and taken - neighbour.holds < 10 * MIB


def train_with_and_without_fallback():
    oomguard.configure(memory_limit="64MiB")
    diagnosis, _ = outcome_of(lambda: oomguard.train(estimator_with(100), one_number))
    policy = oomguard.Policy(cpu_fallback=True)
    return diagnosis, oomguard.train(estimator_with(100), one_number, policy=policy)


@needs_estimator
def test_an_estimator_moves_to_the_cpu_only_if_allowed(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096)
    diagnosis, report = machine.run(train_with_and_without_fallback, TMPDIR=str(tmp_path))
    assert "cpu_fallback=True" in str(diagnosis)
    assert [event.action for event in report.events] == ["cpu"] and not report.failed_allocations
