"""Building and tracing models with no memory behind them, and no trace left afterwards."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.keras import optimizers, sizing
from oomguard._compat.keras.object_state import ObjectState
from oomguard._compat.tensorflow import graphs
from oomguard._patching import patched
from oomguard._sizes import KIB
from oomguard._types import Function, Optimizer, Variable

_SMALL = 64 * KIB
_VARIABLE_OPTIONS = ("name", "trainable", "constraint", "synchronization", "aggregation")


class DryRun:
    """Inside `dry_run`, operations go to a graph that never runs and new variables are hollow.

    Attributes:
        variables: Those that have been created so far.
    """

    def __init__(self) -> None:
        self.graph = graphs.scratch_graph()
        self.symbolic, self.undo = ExitStack(), ExitStack()
        self.variables: list[tf.Variable] = []
        self._largest_real = -1

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """Really runs the block's operations, and gives small variables real storage."""
        self.symbolic.close()
        with patched(self, "_largest_real", _SMALL):
            yield
        self.symbolic.enter_context(self.graph.as_default())

    def remember(self, *subjects: object) -> None:
        """Has whatever the run does to `subjects` from now on undone at its end."""
        self.undo.callback(_remember(*subjects))

    def build_slots(self, optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        # Inside a strategy's scope, the creator comes first: one slot stands for all its copies.
        strategy = optimizers.strategy_of(optimizer) or tf.distribute.get_strategy()
        with strategy.scope(), tf.variable_creator_scope(self.create_variable):
            optimizers.build(optimizer, variables)

    def create_variable(self, next_creator: Function, **options: Any) -> tf.Variable:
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
        self.variables.append(variable)
        return variable


def remember_random_state(*subjects: object) -> Callable[[], None]:
    """Returns what puts back every random generator, Keras' layer names, and `subjects`."""
    python, numpy, restore_globals = random.getstate(), np.random.get_state(), _remember(*subjects)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        restore_globals()

    return restore


def _remember(*subjects: object) -> Callable[[], None]:
    """Returns what puts back `subjects`, and the global state of TensorFlow and Keras."""
    attributes = [*graphs.random_state(), *sizing.global_state()]
    values = [getattr(owner, name, None) for owner, name in attributes]
    objects = ObjectState([*subjects, *values])

    def restore() -> None:
        for (owner, name), value in zip(attributes, values, strict=True):
            setattr(owner, name, value)
        objects.restore()

    return restore


@contextmanager
def random_state_kept(*subjects: object) -> Iterator[None]:
    restore = remember_random_state(*subjects)
    try:
        yield
    finally:
        restore()


@contextmanager
def hollow_variables(*subjects: object) -> Iterator[DryRun]:
    """Whatever the block builds takes no memory, and what it does to `subjects` is undone.

    Python's and NumPy's generators are left alone, as an input pipeline may be drawing from them.
    """
    run = DryRun()
    with run.undo, ExitStack() as stack:
        run.remember(*subjects)
        stack.enter_context(graphs.traces_discarded())
        stack.enter_context(graphs.restores_left_pending())
        stack.enter_context(tf.variable_creator_scope(run.create_variable))
        stack.enter_context(run.symbolic).enter_context(run.graph.as_default())
        yield run


@contextmanager
def dry_run(*subjects: object) -> Iterator[DryRun]:
    """As `hollow_variables`, for a user's code, which may draw numbers or clear the session."""
    with random_state_kept(), graphs.graph_resets_ignored(), hollow_variables(*subjects) as run:
        yield run
