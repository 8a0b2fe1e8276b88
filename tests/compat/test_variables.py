import pytest
import tensorflow as tf

from oomguard._compat.tensorflow import variables


def test_writes_are_announced_before_they_happen():
    variable, seen = tf.Variable([1.0, 2.0]), []
    with variables.before_each_write(lambda written: seen.append(written.numpy().tolist())):
        variable.assign_add([1, 1])
        variable.scatter_update(tf.IndexedSlices([9.0], [0]))

    assert seen == [[1, 2], [2, 3]]


def test_a_shared_value_costs_nothing_and_survives_a_write(pool):
    variable = tf.Variable(tf.ones([2**18]))
    variable.sparse_read([0])
    before = pool.in_use()
    saved = variables.shared_value(variable)
    assert pool.in_use() - before < 2**12

    variable.assign_add(variable)
    variables.restore_value(variable, saved)
    assert variable[0] == 1


def test_a_variable_made_in_a_failed_trace_has_its_value():
    made = []

    @tf.function(autograph=False)
    def step():
        with variables.variables_created_eagerly():
            made.append(tf.Variable(lambda: tf.ones([])))
        raise KeyError

    with pytest.raises(KeyError):
        step()
    assert made[0].numpy() == 1


def test_a_variable_made_in_a_trace_is_still_mirrored():
    made = []

    @tf.function(autograph=False)
    def step():
        with variables.variables_created_eagerly():
            made[:] = made or [tf.Variable(lambda: tf.ones([]))]

    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        step.get_concrete_function()
    assert isinstance(made[0], tf.distribute.DistributedValues)


def test_a_local_variable_is_not_mirrored_and_takes_any_shape():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        variable = variables.local_variable(tf.zeros([0]))
    variables.restore_value(variable, tf.ones([2]))

    assert not isinstance(variable, tf.distribute.DistributedValues)
    assert variable.numpy().tolist() == [1, 1]
