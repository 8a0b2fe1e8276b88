"""Which of a step's gradients go to the host."""

import tensorflow as tf

from oomguard._execution.rollback import size_of
from oomguard._execution.trace import TracedStep
from oomguard._passes.update import LARGE


def large_gradients(trace: TracedStep) -> dict[int, int]:
    """Returns the bytes of each, by its place among the trace's flat outputs.

    A sparse gradient is no larger than the activations that it comes from, and stays.
    """
    found, place = {}, 0
    for spec, weight in zip(trace.gradient_specs, trace.weights, strict=True):
        if isinstance(spec, tf.TensorSpec) and size_of([weight]) >= LARGE:
            found[place] = size_of([weight])
        place += 1 if isinstance(spec, tf.TensorSpec) else 2  # Its values and its indices.
    return found
