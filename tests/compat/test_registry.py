import tensorflow as tf

from oomguard._compat.tensorflow import registry


def test_only_the_gradients_of_new_all_reduces_are_forgotten():
    def reduce(x):
        return tf.distribute.get_replica_context().all_reduce("sum", x)

    def trace(function):
        before = registry.registered_gradients()
        tf.function(lambda x: function(x)).get_concrete_function(tf.TensorSpec([]))
        [name] = registry.registered_gradients() - before
        return name

    earlier, known = trace(reduce), registry.registered_gradients()
    later, users = trace(reduce), trace(tf.custom_gradient(lambda x: (x, lambda slope: slope)))
    registry.forget_all_reduce_gradients(keeping=known)
    assert {earlier, later, users} & registry.registered_gradients() == {earlier, users}
