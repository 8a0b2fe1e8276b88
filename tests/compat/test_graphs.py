import tensorflow as tf

from oomguard._compat.tensorflow import graphs


def test_a_calls_graph_is_found():
    outer = tf.function(lambda x: tf.function(tf.sin)(x)).get_concrete_function(tf.TensorSpec([]))
    (call,) = (op for op in outer.graph.get_operations() if "Call" in op.type)
    body = graphs.called_graph(call, call.get_attr("f").name)
    assert "Sin" in [op.type for op in body.get_operations()]


def test_a_hollow_variable_can_be_traced_and_has_no_storage():
    with graphs.scratch_graph().as_default():
        variable = graphs.hollow_variable(tf.TensorShape([2**40]), tf.float32)
        assert (variable * 2).shape == [2**40]
    assert not variable.is_initialized()


def test_a_reset_inside_a_graph_is_ignored():
    with graphs.graph_resets_ignored(), graphs.scratch_graph().as_default() as graph:
        tf.compat.v1.reset_default_graph()
        assert tf.compat.v1.get_default_graph() is graph


def test_traces_are_discarded():
    function = tf.function(lambda: tf.constant(3))
    with graphs.traces_discarded():
        assert function() == 3
    assert function.experimental_get_tracing_count() == 0


def test_the_random_state_is_where_it_is_expected():
    tf.random.set_seed(7)
    seed, generator, _ = (getattr(owner, name) for owner, name in graphs.random_state())
    before = generator.getstate()
    tf.random.uniform(())
    assert seed == 7
    assert generator.getstate() != before
