"""Building and tracing models with no memory behind them, and no trace left afterwards."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.keras import sizing
from oomguard._compat.keras.object_state import ObjectState
from oomguard._compat.keras.optimizers import raw
from oomguard._compat.tensorflow import graphs
from oomguard._patching import patched
from oomguard._sizes import KIB

_SMALL = 64 * KIB
_VARIABLE_OPTIONS = ("name", "trainable", "constraint", "synchronization", "aggregation")


class DryRun:
    """Inside `dry_run`, operations go to a graph that never runs and new variables are hollow."""

    def __init__(self) -> None:
        self.graph = graphs.scratch_graph()
        self.symbolic = ExitStack()
        self._created: dict[int, tf.Variable] = {}
        self._largest_real = -1

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """Really runs the block's operations, and gives small variables real storage."""
        self.symbolic.close()
        with patched(self, "_largest_real", _SMALL):
            yield
        self.symbolic.enter_context(self.graph.as_default())

    def is_allocated(self, variable: Any) -> bool:
        """Whether `variable` was there before the dry run."""
        stored = raw(variable)
        copies = stored.values if isinstance(stored, tf.distribute.DistributedValues) else [stored]
        return id(copies[0]) not in self._created

    def create_variable(self, next_creator: Callable[..., Any], **options: Any) -> tf.Variable:
        value = options["initial_value"]
        dtype = options.get("dtype") and tf.as_dtype(options["dtype"]).base_dtype
        if callable(value) or not tf.is_tensor(value):
            with graphs.scratch_graph().as_default() as graph:
                graph.outer_graph = self.graph
                value = value() if callable(value) else value
                if not isinstance(value, np.ndarray):
                    value = tf.convert_to_tensor(value, dtype_hint=dtype)
        shape, dtype = tf.TensorShape(value.shape), dtype or tf.as_dtype(value.dtype)
        if (shape.num_elements() or 0) * dtype.size <= self._largest_real:
            variable = next_creator(**options)
        else:
            settings = {name: options.get(name) for name in _VARIABLE_OPTIONS}
            variable = graphs.hollow_variable(shape, dtype, **settings)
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
        stack.callback(ObjectState([*subjects, *values]).restore)
        for (owner, name), value in zip(attributes, values, strict=True):
            stack.callback(setattr, owner, name, value)
        yield


@contextmanager
def dry_run(*subjects: object) -> Iterator[DryRun]:
    """Whatever the block builds takes no memory, and what it does to `subjects` is undone."""
    run = DryRun()
    with ExitStack() as stack:
        stack.enter_context(state_kept(*subjects))
        stack.enter_context(graphs.graph_resets_ignored())
        stack.enter_context(graphs.traces_discarded())
        stack.enter_context(tf.variable_creator_scope(run.create_variable))
        stack.enter_context(run.symbolic).enter_context(run.graph.as_default())
        yield run
