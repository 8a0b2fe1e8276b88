import numpy as np
import pytest
import tensorflow as tf

import oomguard

v1 = tf.compat.v1
WEIGHTS = 4 * (200 * 500 + 500 * 10)


def classifier(batch=None, resource=True, optimizer=v1.train.AdamOptimizer, from_dataset=False):
    with tf.Graph().as_default() as graph:
        if from_dataset:
            rows = tf.data.Dataset.from_tensors(tf.zeros(200)).repeat().batch(8)
            x = v1.data.make_one_shot_iterator(rows).get_next()
        else:
            x = v1.placeholder(tf.float32, [batch, 200])
        for name, width in (("hidden", 500), ("output", 10)):
            with v1.variable_scope(name, use_resource=resource):
                x = tf.nn.relu(x @ v1.get_variable("kernel", [x.shape[1], width]))
        if optimizer:
            optimizer().minimize(tf.reduce_mean(x), v1.train.get_or_create_global_step())
        v1.global_variables_initializer()
        v1.train.Saver()
    return graph


@pytest.fixture(scope="module")
def usual():
    return oomguard.estimate(classifier(), batch_size=4000)


def test_variables_are_told_from_slots_and_named_by_scope(usual):
    assert usual.parameters == usual.gradients == WEIGHTS
    assert usual.optimizer_slots == 2 * WEIGHTS + 4 + 4 + 8  # Adam's two powers, the global step
    assert usual.layers[0].name == "hidden"
    assert usual.activations >= 4 * 4000 * (200 + 2 * 500)
    assert usual.unsized == []


@pytest.mark.parametrize(
    "options", [{"resource": False}, {"batch": 64}, {"from_dataset": True}], ids=str
)
def test_other_ways_to_write_the_graph_agree(usual, options):
    graph = classifier(**options)
    operations = len(graph.get_operations())
    found = oomguard.estimate(graph, batch_size=4000)
    assert (found.parameters, found.optimizer_slots) == (usual.parameters, usual.optimizer_slots)
    assert found.peak == pytest.approx(usual.peak, 0.05)
    assert len(graph.get_operations()) == operations


def test_a_graph_without_collections_agrees(usual):
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(classifier().as_graph_def(), name="")
    found = oomguard.estimate(imported, batch_size=4000)
    assert found.gradients == WEIGHTS
    assert found.peak == pytest.approx(usual.peak, 0.05)


def test_a_fixed_batch_is_the_default():
    assert oomguard.estimate(classifier(batch=64)).batch_size == 64


def test_scaling_a_fixed_batch_leaves_a_convolutions_workspace_alone():
    def convolution(batch):
        with tf.Graph().as_default() as graph:
            images = v1.placeholder(tf.float32, [batch, 32, 32, 3])
            features = tf.nn.conv2d(images, v1.get_variable("kernel", [3, 3, 3, 8]), 1, "SAME")
            v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(tf.tanh(features)))
        return oomguard.estimate(graph, batch_size=500).peak

    assert convolution(5) == pytest.approx(convolution(None), 0.3)


def test_a_graph_that_does_not_train_has_only_a_forward_pass(usual):
    found = oomguard.estimate(classifier(optimizer=None), batch_size=4000)
    assert (found.parameters, found.optimizer_slots, found.gradients) == (WEIGHTS, 0, 0)
    assert 4 * 4000 * (200 + 500) <= found.activations < usual.activations


def test_an_empty_graph_needs_nothing():
    assert oomguard.estimate(tf.Graph()).peak == 0


def recurrent(v2_control_flow):
    was_v2 = v1.control_flow_v2_enabled()
    switch = {True: v1.enable_control_flow_v2, False: v1.disable_control_flow_v2}
    switch[v2_control_flow]()
    try:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [None, None, 64], "x")
            kernel, steps = v1.get_variable("kernel", [64, 64]), tf.transpose(x, [1, 0, 2])
            states = tf.scan(lambda state, step: tf.tanh(state @ kernel + step), steps, x[:, 0])
            loss = tf.cond(x[0, 0, 0] > 0, lambda: tf.reduce_sum(states), lambda: 0.0)
            v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    finally:
        switch[was_v2]()
    return graph


def test_tf1_loops_are_sized_like_tf2_loops():
    feeds = {"x:0": np.zeros((1, 100, 64))}
    old, new = (oomguard.estimate(recurrent(v2), feeds, batch_size=256) for v2 in (False, True))
    assert new.activations >= 3 * 256 * 100 * 64 * 4
    assert old.peak == pytest.approx(new.peak, 0.3)
    assert old.unsized == new.unsized == []


def test_an_open_dimension_is_named():
    assert "x:0 (an input of shape" in oomguard.estimate(recurrent(True)).unsized[0]
