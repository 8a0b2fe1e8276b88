"""Building and tracing models with no memory behind them, and no trace left afterwards."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._footprint.snapshot import Snapshot
from oomguard._keras_compat import sizing
from oomguard._keras_compat.optimizers import raw
from oomguard._patching import patched
from oomguard._tf_private import graphs

_VARIABLE_OPTIONS = ("name", "trainable", "constraint", "synchronization", "aggregation")


class DryRun:
    """Inside `dry_run`, operations go to a graph that never runs and new variables are hollow."""

    def __init__(self) -> None:
        self.graph = graphs.scratch_graph()
        self._created: dict[int, tf.Variable] = {}

    def is_allocated(self, variable: Any) -> bool:
        """Whether `variable` was there before the dry run."""
        return id(raw(variable)) not in self._created

    def create_variable(self, _next_creator: Callable[..., Any], **options: Any) -> tf.Variable:
        value = options["initial_value"]
        dtype = options.get("dtype") and tf.as_dtype(options["dtype"]).base_dtype
        if callable(value) or not tf.is_tensor(value):
            with graphs.scratch_graph().as_default() as graph:
                graph.outer_graph = self.graph
                value = value() if callable(value) else value
                if not isinstance(value, np.ndarray):
                    value = tf.convert_to_tensor(value, dtype_hint=dtype)
        variable = graphs.hollow_variable(
            tf.TensorShape(value.shape),
            dtype or tf.as_dtype(value.dtype),
            **{name: options.get(name) for name in _VARIABLE_OPTIONS},
        )
        self._created[id(variable)] = variable
        return variable


@contextmanager
def state_kept(*subjects: object) -> Iterator[None]:
    """On leaving, `subjects`, the random state and Keras' layer names are as they were."""
    attributes = [*graphs.random_state(), *sizing.global_state()]
    values = [getattr(owner, name, None) for owner, name in attributes]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(Snapshot([*subjects, *values]).restore)
        for (owner, name), value in zip(attributes, values, strict=True):
            stack.callback(setattr, owner, name, value)
        yield


@contextmanager
def dry_run(*subjects: object) -> Iterator[DryRun]:
    """Whatever the block builds takes no memory, and what it does to `subjects` is undone."""
    run = DryRun()
    with ExitStack() as stack:
        stack.enter_context(state_kept(*subjects))
        # Builders often call `clear_session`, which refuses to reset the graph from inside one.
        for module in {tf.compat.v1, tf.compat.v2.compat.v1}:
            stack.enter_context(patched(module, "reset_default_graph", lambda: None))
        stack.enter_context(graphs.traces_discarded())
        stack.enter_context(tf.variable_creator_scope(run.create_variable))
        stack.enter_context(run.graph.as_default())
        yield run
