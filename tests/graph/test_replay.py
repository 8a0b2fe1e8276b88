import numpy as np
import pytest
import tensorflow as tf

from oomguard._compat.tensorflow.functions import written_variables
from oomguard._graph.replay import arguments_of, as_function, operations_between

X = np.arange(6, dtype="float32").reshape(3, 2) / 10


class Step:
    """A step with a nested function, a loop, a branch, their gradients and a variable write."""

    def __init__(self):
        self.weight, self.calls = tf.Variable([[0.5, 1.0], [-1.0, 2.0]]), tf.Variable(0)
        self.function = tf.function(self._step).get_concrete_function(tf.TensorSpec([None, 2]))
        self.graph = self.function.graph

    def _step(self, x):
        self.calls.assign_add(1)
        with tf.GradientTape() as tape:
            self.middle = h = tf.function(lambda x: tf.tanh(x @ self.weight))(x)
            for _ in tf.range(3):
                h = tf.sin(h @ self.weight)
            with tf.device("CPU:0"):
                loss = tf.reduce_sum(h) if tf.size(h) > 2 else tf.reduce_mean(h)
        return [loss, tape.gradient(loss, self.weight)]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_part_computes_from_the_given_tensors_and_has_no_side_effects(jit_compile):
    step = Step()
    first = as_function(step.function, arguments_of(step.function), [step.middle])
    assert not written_variables(first)
    (middle,) = first(tf.constant(X))
    np.testing.assert_allclose(middle, np.tanh(X @ step.weight.numpy()), rtol=1e-6)
    assert step.calls.numpy() == 0

    double = tf.function(lambda x: 2 * tf.exp(x)).get_concrete_function(tf.TensorSpec([None, 2]))
    inner = double.graph.get_tensor_by_name("Exp:0")
    rest = as_function(double, [inner], double.outputs, jit_compile=jit_compile)
    np.testing.assert_array_equal(rest(tf.constant(X))[0], 2 * X)


def test_any_cut_gives_the_result_of_the_whole_and_writes_once():
    step = Step()
    expected = step.function(tf.constant(X))
    arguments, results = arguments_of(step.function), step.graph.outputs
    operations = operations_between(arguments, results, step.graph.control_outputs)
    for cut in range(1, len(operations), len(operations) // 5):
        head, tail = operations[:cut], operations[cut:]
        wanted = {t.name for op in tail for t in op.inputs} | {t.name for t in results}
        crossing = [*arguments, *(t for op in head for t in op.outputs if t.name in wanted)]
        step.calls.assign(0)
        handed_over = as_function(step.function, arguments, crossing, head)(tf.constant(X))
        found = as_function(step.function, crossing, results, tail)(*handed_over)
        for got, reference in zip(found, expected, strict=True):
            np.testing.assert_allclose(got, reference, rtol=1e-6)
        assert step.calls.numpy() == 1


def test_a_copy_keeps_its_devices_and_knows_the_variables_that_it_writes():
    step = Step()
    arguments, results = arguments_of(step.function), step.graph.outputs
    operations = operations_between(arguments, results, step.graph.control_outputs)
    copy = as_function(step.function, arguments, results, operations)
    placed = {op.name: op.device for op in operations if op.device}
    assert placed
    assert placed == {op.name: op.device for op in copy.graph.get_operations() if op.device}
    assert [v.ref() for v in written_variables(copy)] == [step.calls.ref()]
