import pytest
import tensorflow as tf

from oomguard._compat.tensorflow import estimator as private

v1 = tf.compat.v1

needs_estimator = pytest.mark.skipif(
    not hasattr(tf, "estimator"), reason="tf.estimator ends with TensorFlow 2.15"
)


def input_fn():
    return tf.data.Dataset.from_tensors(([1.0], [2.0]))


def doubling(call, features, labels, mode, config):
    return call(2 * features, labels, mode, config)


@pytest.fixture
def estimator(tmp_path):
    """Predicts its input times `params["factor"]`."""

    def model_fn(features, labels, mode, params):
        step = v1.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, features * params["factor"], tf.zeros([]), step)

    return tf.estimator.Estimator(model_fn, str(tmp_path), params={"factor": 3.0})


def prediction(estimator):
    return next(estimator.predict(input_fn))


@needs_estimator
def test_model_calls_are_routed_for_a_block_or_for_good(estimator):
    with private.model_calls_through(estimator, doubling):
        assert prediction(estimator) == 6
    assert prediction(estimator) == 3
    private.keep_model_calls_through(estimator, doubling)
    assert prediction(estimator) == 6


@needs_estimator
def test_params_are_replaced_for_a_block(estimator):
    with private.with_params(estimator, {"factor": 5.0}):
        assert prediction(estimator) == 5
    assert estimator.params == {"factor": 3.0}


@needs_estimator
def test_the_session_config_is_replaced_for_a_block(estimator):
    counts = []

    class CountDevices(v1.train.SessionRunHook):
        def after_create_session(self, session, coord):
            counts.append(len(session.list_devices()))

    with private.with_session_config(estimator, v1.ConfigProto(device_count={"CPU": 3})):
        estimator.train(input_fn, [CountDevices()], steps=1)
    estimator.train(input_fn, [CountDevices()], steps=1)
    assert counts == [3, 1]


@needs_estimator
def test_the_default_session_config_is_what_an_estimator_gets(estimator):
    assert private.default_session_config() == estimator.config.session_config


@needs_estimator
def test_the_input_comes_with_the_hooks_that_start_it(estimator):
    with tf.Graph().as_default():
        features, labels, hooks = private.input_of(estimator, input_fn)
        with v1.train.SingularMonitoredSession(hooks) as session:
            assert session.run([features, labels]) == [[1], [2]]


def by_optimizer(weight):
    return v1.train.GradientDescentOptimizer(1).compute_gradients(tf.reduce_sum(weight**2))[0][0]


def by_tape(weight):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight**2)
    return tape.gradient(loss, [weight])[0]


def slope_at_3(differentiate, patch):
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable([3.0], use_resource=True)
        with patch():
            slope = differentiate(weight)
        session.run(weight.initializer)
        return session.run(slope)[0]


def negated():
    return private.gradients_through(lambda differentiate, ys, xs: [-differentiate()[0]])


@pytest.mark.parametrize("differentiate", [by_optimizer, by_tape])
def test_gradients_are_routed(differentiate):
    assert slope_at_3(differentiate, negated) == -6


def test_one_link_of_a_chain_of_gradients_is_left_alone():
    assert slope_at_3(lambda w: tf.gradients(w**2, [w], [tf.ones(1)])[0], negated) == 6


@pytest.mark.parametrize("taped", [False, True])
def test_what_flows_through_one_operation_is_scaled(taped):
    with tf.Graph().as_default(), v1.Session() as session:
        x = tf.constant([3.0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            squares = x**2
            loss = tf.reduce_sum(squares) + tf.reduce_sum(x)
        with private.gradients_scaled({("Sum", squares.ref()): tf.constant(10.0)}):
            [slope] = tape.gradient(loss, [x]) if taped else tf.gradients(loss, [x])
        assert session.run(slope) == [61]


def test_operations_run_at_once_inside_a_graph():
    with tf.Graph().as_default(), private.eagerly():
        assert tf.add(1, 2).numpy() == 3


@pytest.mark.parametrize("as_functions", [False, True])
def test_a_branch_is_told_from_the_graph_around_it(monkeypatch, as_functions):
    from tensorflow.python.ops import control_flow_util

    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", as_functions)
    seen = []

    def look():
        op = tf.constant(1).op
        seen.append((private.is_in_control_flow(graph), private.runs_unconditionally(op)))
        return op.outputs[0]

    with tf.Graph().as_default() as graph:
        look()
        tf.cond(v1.placeholder(tf.bool, []), look, lambda: 0)
    # A branch that is a function has a graph of its own, which no walk of this one enters.
    assert seen == [(False, True), (True, as_functions)]
