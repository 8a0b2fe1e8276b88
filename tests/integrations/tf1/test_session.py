"""`oomguard.session` on the capped CPU. `tests/simulated/test_graph_mode.py` has it on GPUs."""

import pytest
import tensorflow as tf

import oomguard
from tests.integrations.tf1.jobs import v1
from tests.support import isolation
from tests.support.memory import MIB


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.fixture
def leave_free(pool):
    held = []

    def leave_free(mib):
        with tf.init_scope(), tf.__internal__.eager_context.eager_mode():
            held.extend(pool.ballast(leaving=mib))

    yield leave_free
    held.clear()


def variable(name, mib):
    return v1.get_variable(name, [mib * MIB // 4], initializer=v1.random_normal_initializer())


def flattened_images_with_adam():
    """16 MiB of weights, and twice that in slots."""
    images = tf.reshape(v1.placeholder(tf.float32, [None, 128, 128]), [-1, 128 * 128])
    hidden = images @ v1.get_variable("wide/kernel", [128 * 128, 256], use_resource=False)
    logits = hidden @ v1.get_variable("head/kernel", [256, 2])
    v1.train.AdamOptimizer().minimize(tf.reduce_mean(logits))


def test_it_is_a_session_that_trains(graph):
    weight = v1.get_variable("weight", initializer=4.0)
    step = v1.train.GradientDescentOptimizer(0.25).minimize(weight**2)
    with oomguard.session() as session:
        assert isinstance(session, v1.Session) and session.graph is graph
        v1.global_variables_initializer().run()
        session.run(step)
        assert weight.eval() == 2
    with pytest.raises(RuntimeError, match="closed Session"):
        session.run(step)


def test_a_config_keeps_its_settings_and_gains_soft_placement():
    own = v1.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default() as other, tf.device("/gpu:0"):
        doubled = v1.placeholder_with_default(2.0, []) * 2
    with (
        v1.Session(graph=other, config=own) as plain,
        pytest.raises(tf.errors.InvalidArgumentError, match="Cannot assign a device"),
    ):
        plain.run(doubled)
    with oomguard.session(graph=other, config=own) as session:
        assert session.run(doubled) == 4 and len(session.list_devices()) == 2
    assert own == v1.ConfigProto(device_count={"CPU": 2})


@pytest.mark.slow
def test_a_model_too_large_is_named_before_the_initialiser_would_fail(leave_free):
    flattened_images_with_adam()
    leave_free(40)
    with pytest.raises(oomguard.OutOfMemoryError) as caught:
        oomguard.session()
    error = caught.value
    assert error.diagnosis.cause == "model-too-large" and error.__cause__ is None
    assert "wide (16 MiB)" in str(error) and "slots 32 MiB" in str(error)

    with v1.Session() as plain, pytest.raises(tf.errors.ResourceExhaustedError, match="OOM"):
        plain.run(v1.global_variables_initializer())


def test_variables_that_are_made_later_are_checked_at_the_next_run(leave_free):
    leave_free(40)
    with oomguard.session() as session:
        session.run(variable("first", 15).initializer)
        session.run(variable("second", 15).initializer)
        with pytest.raises(oomguard.OutOfMemoryError, match=r"third \(20 MiB\)") as caught:
            session.run(variable("third", 20).initializer)
    assert caught.value.diagnosis.cause == "model-too-large"


def test_variables_on_a_server_are_not_held_against_this_device(leave_free):
    with tf.device("/job:ps"):
        variable("table", 100)
    leave_free(40)
    with oomguard.session() as session:
        assert session.graph.get_operation_by_name("table").device == "/job:ps"


def test_a_placement_error_is_explained_and_passed_on(caplog):
    with tf.device("/job:worker/task:0"):
        weight = variable("weight", 1)
    with oomguard.session() as session, pytest.raises(tf.errors.InvalidArgumentError) as caught:
        session.run(weight.initializer)
    assert type(caught.value) is tf.errors.InvalidArgumentError
    assert "asks for /job:worker/task:0" in caplog.text and "CPU:0 of /job:localhost" in caplog.text


def test_other_errors_pass_in_silence(caplog):
    with oomguard.session() as session, pytest.raises(tf.errors.InvalidArgumentError, match="feed"):
        session.run(v1.placeholder(tf.float32) + 1)
    assert not [record for record in caplog.records if record.name == "oomguard"]


@pytest.mark.parametrize("argument", ["graph", "config"])
def test_bad_arguments(argument):
    with pytest.raises(TypeError, match=f"`{argument}` should be .* Received: dict"):
        oomguard.session(**{argument: {}})


def open_a_terabyte_with_no_cap():
    v1.disable_eager_execution()
    v1.get_variable("huge", [2**19, 2**19])
    try:
        oomguard.session()
    except oomguard.OutOfMemoryError as error:
        return error.diagnosis


@pytest.mark.slow
def test_with_no_cap_the_limit_is_the_hosts_memory():
    diagnosis = isolation.isolated(open_a_terabyte_with_no_cap, env={"CUDA_VISIBLE_DEVICES": ""})
    assert diagnosis.cause == "model-too-large" and "huge (1 TiB)" in str(diagnosis)
