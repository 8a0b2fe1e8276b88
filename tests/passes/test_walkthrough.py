"""The programs that the architecture page prints are those that the passes make."""

import pytest
import tensorflow as tf

from oomguard._coupling.partition import partition
from oomguard._ir.printing import as_text
from oomguard._passes.accumulate import accumulate
from oomguard._passes.split import split
from oomguard._runtime.read import read_function
from tests.support.isolation import ROOT


@pytest.mark.any_version
def test_the_page_prints_each_program():
    w = tf.Variable(tf.ones([4, 2]))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(tf.tanh(x @ w))
        return loss, tape.gradient(loss, w)

    function = tf.function(step).get_concrete_function(tf.TensorSpec([None, 4]))
    traced = read_function(function.graph, compiled=False)
    in_chunks = split(traced, partition(traced, [(64, 4)], 64).splitting({}))
    page = (ROOT / "docs" / "architecture.md").read_text()

    for program in traced, in_chunks, accumulate(in_chunks, {}):
        assert f"```text\n{as_text(program)}\n```" in page
