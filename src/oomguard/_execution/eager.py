"""Running an eager step from traces, so that it can be split and keep its result.

People run a step eagerly for Python's sake: a callback may change a number that the step reads. So
the step is traced again for every batch, and what was prepared is used only for an equal trace.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow import registry
from oomguard._compat.tensorflow.graphs import seeds_shifted
from oomguard._compat.tensorflow.unknown_sizes import FRAMEWORKS
from oomguard._execution.batch import Batch
from oomguard._execution.executor import Executor
from oomguard._execution.step import Step
from oomguard._execution.traces import Traces
from oomguard._footprint.dry_run import remember_random_state
from oomguard._graph.digest import array_digest, function_digest
from oomguard._graph.objects import is_plain, is_variable, reached
from oomguard._ir.effects import has_outside_effect, only_logs
from oomguard._messages import logger
from oomguard._patching import intercepted
from oomguard._types import Function

_MOST_TRACES = 8


class Retracer:
    """Finds the executor for what an eager step would compute on each batch."""

    def __init__(self, step: Step) -> None:
        self.step = replace(step, eager=False, jit_compile=False, autograph=True)
        self._numbers = count()
        self._executors: dict[Hashable, Executor] = {}

    def executor_for(self, batch: Batch) -> Executor:
        known = registry.registered_gradients()
        traces = Traces(self.step, batch.signature(any_size=False), batch, batch.size)
        trace = traces.deferred
        variables = [*trace.original.variables, *trace.weights]
        # The update is traced later, so what it is traced from stands for it.
        constraints = [it.constraint for call in trace.calls for it in call.variables]
        settings = python_state([*self.step.optimizers, *constraints])
        key = function_digest(trace.original), tuple(map(id, variables)), settings
        if executor := self._executors.pop(key, None):
            registry.forget_gradients(keeping=known)
            return self._executors.setdefault(key, executor)
        if len(self._executors) == _MOST_TRACES:
            del self._executors[next(iter(self._executors))]
        if (number := next(self._numbers)) and trace.has_seeded_kernel:
            # Each trace has kernels of its own, which would all draw the same numbers.
            step = replace(self.step, surroundings=partial(self._with_other_seeds, number))
            traces = Traces(step, traces.signature, batch, batch.size)
        return self._executors.setdefault(key, Executor(traces))

    @contextmanager
    def _with_other_seeds(self, number: int) -> Iterator[None]:
        with self.step.surroundings(), seeds_shifted(number):
            yield


def why_not_traceable(retracer: Retracer, batch: Batch) -> str | None:
    """Returns why a trace cannot stand for the step, or None. An eager attempt may have failed."""
    function = retracer.step.function
    restore = remember_random_state(function)
    askers: set[str] = set()

    def note_asker(executing_eagerly: Function) -> bool:
        askers.add(sys._getframe(2).f_globals["__name__"].partition(".")[0])
        return executing_eagerly()

    try:
        with intercepted(tf, "executing_eagerly", note_asker):
            first = retracer.executor_for(batch)  # It may build layers.
        before, nodes = python_state([function]), first.traces.deferred.program.nodes
        if retracer.executor_for(batch) is not first or python_state([function]) != before:
            reason = "it changes Python objects or draws from Python's generators"
        elif askers - FRAMEWORKS:
            reason = "it asks whether it runs eagerly"
        elif any(has_outside_effect(node) and not only_logs(node) for node in nodes):
            reason = "it has effects that the failed attempt may already have had"
        else:
            return None
    except Exception as error:
        logger.debug("could not trace the eager step", exc_info=error)
        reason = f"it cannot be traced ({type(error).__name__})"
    restore()
    return reason


def python_state(roots: Iterable[object]) -> tuple[Hashable, ...]:
    """Returns the numbers, texts, arrays and tensors that `roots` and their code lead to."""
    state: list[Hashable] = []
    for item in reached(roots):
        if is_plain(item) or isinstance(item, np.generic):
            state.append(repr(item))
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            state.append(array_digest(item))
        elif isinstance(item, tf.Tensor) and not is_variable(item):
            state.append(item.ref())
    return tuple(state)
