import cProfile
import pstats

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from oomguard._footprint.peak import StepMemory

MIB = 2**20
ROWS = tf.TensorSpec([None, 256])
ONE_MIB = (1024, 256)


def memory_of(function, *specs, jit_compile=False):
    traced = tf.function(function).get_concrete_function(*specs or [ROWS])
    return StepMemory.of(traced, jit_compile=jit_compile)


def copies(function, **options):
    """How many tensors the size of the input are live at the peak, the input among them."""
    return memory_of(function, **options).peak([ONE_MIB]) / MIB


def measured_peak(pool, run):
    with pool.in_one_block():
        before = pool.in_use()
        tf.config.experimental.reset_memory_stats("CPU:0")
        run()
        return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def about(count):
    """The allowance for the allocator's padding is under a tenth."""
    return pytest.approx(count * 1.03, rel=0.04)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        pytest.param(lambda x: tf.reshape(x, [-1]), 1, id="a view"),
        pytest.param(lambda x: tf.tanh(tf.exp(x) + 1), 2, id="in place"),
        pytest.param(lambda x: (tf.exp(x), tf.sin(x)), 3, id="outputs stay"),
        pytest.param(lambda x: (tf.exp(x), tf.exp(x)), 2, id="repeats merge"),
        pytest.param(lambda x: (tf.tile(x, [9, 1]), tf.exp(x))[1], 2, id="dead ends"),
        pytest.param(lambda x: tf.cast(x, tf.float64), 3, id="a wider type"),
        pytest.param(lambda x: tf.function(tf.exp)(tf.sin(x)), 2, id="a call"),
        pytest.param(lambda x: tf.ones([tf.shape(x)[0] * 3, 256]), 4, id="a computed shape"),
    ],
)
def test_buffers_are_shared_and_freed_as_tensorflow_does(function, count):
    assert copies(function) == about(count)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        pytest.param(lambda x: tf.reduce_max(tf.tile(x, [8, 1]), 1), 17, id="a second tensor"),
        pytest.param(lambda x: tf.tile(x, [8, 1]), 9, id="nothing follows"),
        pytest.param(lambda x: tf.reduce_max(tf.tile(x, [300, 1]), 1), 429, id="128 MiB at most"),
    ],
)
def test_a_tensor_that_must_leave_memory_for_others_needs_more_than_its_size(function, count):
    _, pool = memory_of(function).peak_and_pool([ONE_MIB], samples=ONE_MIB[0])

    assert pool / MIB == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize(("side", "channels"), [(8, 16), (32, 32)])
def test_a_convolutions_input_gradient_unfolds_small_images_together(pool, side, channels):
    kernel, gradient = tf.ones([3, 3, channels, channels]), tf.ones([32, side, side, channels])

    @tf.function
    def function(gradient):
        return tf.nn.conv2d_transpose(gradient, kernel, gradient.shape, 1)

    memory = StepMemory.of(function.get_concrete_function(gradient), jit_compile=False)
    measured = measured_peak(pool, lambda: function(gradient)) + gradient.numpy().nbytes

    assert memory.peak([gradient.shape]) == pytest.approx(measured, rel=0.15)


def test_variables_are_not_counted():
    weights = tf.Variable(tf.ones([256, 256]))
    assert memory_of(lambda x: x @ weights).peak([(4, 256)]) < 10_000


def test_a_variable_read_by_row_is_copied_when_read_whole():
    table = tf.Variable(tf.ones(ONE_MIB))
    memory = memory_of(lambda x: tf.gather(table, [0]) + tf.reduce_sum(table))
    assert memory.peak([(1, 256)]) / MIB == about(1)


def test_the_larger_branch_counts_unless_the_shapes_decide():
    def choose(condition):
        return lambda x: tf.cond(condition(x), lambda: tf.tile(x, [4, 1]), lambda: tf.exp(x))

    assert copies(choose(lambda x: x[0, 0] > 0)) == about(5)
    assert copies(choose(lambda x: tf.shape(x)[0] < 10)) == about(2)


def test_xla_does_not_store_what_it_can_fuse():
    def function(x):
        return tf.reduce_sum(x * 2 + 1, axis=1)

    assert copies(function) == about(2)
    assert copies(function, jit_compile=True) == about(1)
    assert copies(lambda x: tf.function(function, jit_compile=True)(x)) == about(1)


def test_a_loop_keeps_a_tensor_from_each_turn_for_its_gradient():
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            last = tf.foldl(lambda state, step: tf.tanh(state + step), x, tf.zeros_like(x[0]))
        return tape.gradient(last, x)

    memory = memory_of(function, tf.TensorSpec([None, None, 256]))
    assert memory.peak([(200, 64, 256)]) == pytest.approx(2 * memory.peak([(100, 64, 256)]), 0.03)
    assert memory.peak([(100, 64, 256)]) > 3 * 100 * 64 * 256 * 4
    assert memory.unsized == []


@pytest.mark.parametrize("samples", [8, 256])
def test_a_loop_under_xla_keeps_a_weight_from_each_turn_and_nothing_for_its_shape(pool, samples):
    weights = tf.Variable(tf.ones([256, 256]))

    @tf.function(jit_compile=True)
    def function(x):
        with tf.GradientTape() as tape:
            last = tf.foldl(lambda state, step: tf.tanh(state @ weights + step + 1), x, x[0])
        return tape.gradient(last, weights)

    traced = function.get_concrete_function(tf.TensorSpec([None, None, 256]))
    shape = (50, samples, 256)
    measured = measured_peak(pool, lambda: traced(tf.zeros(shape)))

    assert measured <= StepMemory.of(traced, jit_compile=True).peak([shape]) <= 1.3 * measured


def test_a_tensor_that_grows_in_a_loop_counts_at_its_last_size():
    def function(x):
        return tf.while_loop(
            lambda turn, _: turn < 9,
            lambda turn, grown: (turn + 1, tf.concat([grown, x], 0)),
            (0, x),
            shape_invariants=(tf.TensorShape([]), ROWS.shape),
        )[1]

    assert 11 <= copies(function) <= 23


@pytest.mark.parametrize(
    ("function", "place"),
    [
        (lambda x: tf.exp(tf.numpy_function(np.copy, [x], tf.float32, name="mine")), "mine (PyF"),
        (lambda x: tf.while_loop(lambda x: x[0, 0] < 9, lambda x: [x + 1], [x]), "unknown length"),
    ],
)
def test_what_cannot_be_sized_is_named(function, place):
    memory = memory_of(function)
    assert memory.peak([ONE_MIB]) >= MIB
    assert [name for name in memory.unsized if place in name] == memory.unsized != []


def test_rows_that_an_operation_hides_are_taken_to_be_the_batch():
    def function(x):
        return tf.exp(tf.ensure_shape(tf.numpy_function(np.copy, [x], tf.float32), [None, 2**12]))

    memory = memory_of(function, tf.TensorSpec([None, 1]))
    assert memory.peak([(64, 1)]) >= MIB
    assert memory.unsized


def test_the_wrong_number_of_shapes_is_refused():
    with pytest.raises(ValueError, match="Expected 1 input shapes"):
        memory_of(tf.exp).peak([])


def test_work_grows_in_step_with_the_graph():
    """Counts Python calls, which unlike time do not depend on the machine's load."""

    def calls(depth):
        def function(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = x
                for _ in range(depth):
                    y = y + tf.tanh(y)
            return tape.gradient(y, x)

        traced = tf.function(function, autograph=False).get_concrete_function(ROWS)
        with cProfile.Profile() as profile:
            StepMemory.of(traced, jit_compile=False).peak([ONE_MIB])
        return pstats.Stats(profile).total_calls

    assert calls(40) < 11 * calls(4)


@pytest.fixture(scope="module")
def reshaping():
    """Its result is 64 times its input, at a shape that takes arithmetic to find."""

    def function(images):
        count, height, width, channels = tf.unstack(tf.shape(images))
        halved = tf.cast(tf.cast(tf.shape(images)[1:3], tf.float32) * 0.5, tf.int32)
        small = tf.image.resize(images, tf.maximum(halved, 1), "nearest")[:, ::2]
        rows = tf.reshape(tf.transpose(small, [0, 3, 1, 2]), [count * channels, -1, 1])
        return tf.broadcast_to(rows, tf.concat([tf.shape(rows)[:-1], [256 + height + width]], 0))

    traced = tf.function(function).get_concrete_function(tf.TensorSpec([None, None, None, 3]))
    return traced, StepMemory.of(traced, jit_compile=False)


@given(count=st.integers(1, 4), height=st.integers(2, 24), width=st.integers(2, 24))
def test_shapes_agree_with_running_the_function(reshaping, count, height, width):
    traced, memory = reshaping
    images = np.zeros((count, height, width, 3), "float32")
    needed = traced(tf.constant(images)).numpy().nbytes + images.nbytes
    assert needed <= memory.peak([images.shape]) <= 1.08 * needed + 1024
    assert memory.unsized == []
