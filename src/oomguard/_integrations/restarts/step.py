"""Identifying a model's steps by tracing them in a dry run, which leaves everything as it was."""

import copy
import itertools
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.keras import backups, models
from oomguard._compat.tensorflow import functions, registry
from oomguard._compat.tensorflow.replicas import real_strategy
from oomguard._footprint.batches import describe
from oomguard._footprint.dry_run import DryRun, dry_run, random_state_kept
from oomguard._footprint.variables import build_variables
from oomguard._graph.digest import digest_of, graph_digest
from oomguard._graph.objects import is_own, reached
from oomguard._graph.walk import ancestors
from oomguard._integrations.restarts.fingerprint import Fingerprint
from oomguard._messages import logger
from oomguard._patching import intercepted
from oomguard._types import ConcreteFunction, Function, Model, Nest

_Arguments = dict[str, Any]


@dataclass(frozen=True)
class Traces:
    """What the traces of a model's steps show.

    Attributes:
        digest: Of what they compute. None if they cannot be traced.
        initializers: A digest of how each variable that does not exist yet gets its value.
        variables: The existing variables that they use, apart from metrics.
        written: The `id` of the handle of each that they change.
    """

    digest: str | None = None
    initializers: list[str] = field(default_factory=list)
    variables: list[tf.Variable] = field(default_factory=list)
    written: set[int] = field(default_factory=set)


def trace_steps(model: Model, arguments: _Arguments) -> tuple[Traces, _Arguments]:
    """Returns the traces, and the arguments to use from now on, which give the same batches."""
    is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
    # Replicas are traced in threads of their own, where a dry run has no say.
    if is_eager or real_strategy(model.distribute_strategy) or arguments.get("x") is None:
        return Traces(), arguments
    first = None
    if isinstance(x := arguments["x"], Iterator) and not isinstance(x, tf.data.Iterator):
        first = list(itertools.islice(x, 1))
        arguments = {**arguments, "x": (batch for batch in itertools.chain(first, x))}
    validates = arguments.get("validation_data") is not None or arguments.get("validation_split")
    steps = [model.train_step, *([model.test_step] if validates else [])]
    for free_axes in (3, 1, 0):
        try:
            specs = _specs(arguments, first, free_axes)
            return _trace(model, steps, specs), arguments
        except (tf.errors.ResourceExhaustedError, MemoryError):
            raise
        except Exception:  # If the step is at fault, `fit` will say so.
            logger.debug("could not trace the step to identify it", exc_info=True)
    return Traces(), arguments


def _specs(arguments: _Arguments, first: list[Nest] | None, free_axes: int) -> Nest:
    """Returns a batch's specs, in which up to `free_axes` leading axes may have any size."""
    x, size = arguments["x"], arguments.get("batch_size") or 32
    is_peeked = first is not None or hasattr(x, "on_epoch_end")
    if isinstance(x, tf.data.Dataset | tf.data.Iterator):
        specs = x.element_spec
    elif is_peeked:
        with _python_state_kept(x) as subjects, random_state_kept(*subjects):
            specs = describe(x[0] if first is None else first[0], None, None).specs[0]
    else:
        given = (x, arguments.get("y"), arguments.get("sample_weight"))
        specs = describe(tuple(it for it in given if it is not None), None, None).specs[0]
        specs = specs[0] if len(specs) == 1 else specs
    if arguments.get("class_weight") and len(specs) == 2:
        specs = (*specs, tf.TensorSpec([None]))

    def loosened(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
            return spec
        shape = [None if free_axes else size, *spec.shape[1:]]
        if is_peeked:  # The first batch's lengths may be a matter of chance. Channels are not.
            free = min(free_axes, len(shape) - spec.dtype.is_floating)
            shape = [*[None] * free, *spec.shape[free:]]
        return tf.TensorSpec(shape, spec.dtype)

    return tf.nest.map_structure(loosened, specs)


def _trace(model: Model, steps: Sequence[Function], specs: Nest) -> Traces:
    initializers: list[str] = []
    with _python_state_kept(model) as subjects, dry_run(model, *subjects) as run:
        with _initializers_noted(run, initializers.append):
            build_variables(model, specs[0] if isinstance(specs, tuple) else specs, run)
            traced = [_traced(model, step, specs) for step in steps]
        metrics = (it for metric in model.metrics for it in backups.components(metric.variables))
        others = {id(it.handle) for it in (*metrics, *run.variables)}
    logs = [function.structured_outputs for function in traced]
    names = [re.sub(r"_\d+", "", str(key)) for it in logs if isinstance(it, Mapping) for key in it]
    found = Fingerprint(traced, opaque=[model])
    used = (it for it in found.items if isinstance(it, tf.Variable))
    return Traces(
        digest_of(found.digest(), sorted(names)),
        initializers,
        [it for it in used if id(it.handle) not in others],
        {id(it.handle) for function in traced for it in functions.written_variables(function)},
    )


def _traced(model: Model, step: Function, specs: Nest) -> ConcreteFunction:
    known = registry.registered_gradients()
    function = tf.function(lambda data: step(data), autograph=models.uses_autograph(model))
    try:
        return function.get_concrete_function(specs)
    finally:
        registry.forget_all_reduce_gradients(keeping=known)


@contextmanager
def _initializers_noted(run: DryRun, note: Callable[[str], None]) -> Iterator[None]:
    def create(make_hollow: Function, next_creator: Function, **options: Any) -> tf.Variable:
        value = options["initial_value"]

        def initial_value() -> Any:
            made = value() if callable(value) else value
            note(Fingerprint(_recipe(made)).digest())
            return made

        given = initial_value if callable(value) else initial_value()
        return make_hollow(next_creator, **options | {"initial_value": given})

    with (
        intercepted(run, "create_variable", create),
        tf.variable_creator_scope(run.create_variable),
    ):
        yield


def _recipe(value: Any) -> list[object]:
    """Returns `value` or, if it is symbolic, its operations and the tensors that they capture."""
    if not tf.is_symbolic_tensor(value):
        return [value]
    operations = ancestors([value])
    definition = tf.compat.v1.GraphDef(node=[it.node_def for it in operations])
    captured = (outer for outer, inner in value.graph.captures if inner.op in operations)
    return [graph_digest(definition), *captured]


@contextmanager
def _python_state_kept(root: object) -> Iterator[list[object]]:
    """Puts back the globals, closures, classes and NumPy generators that `root`'s code can reach.

    Yields the other objects that it reaches, for a dry run to put back.
    """
    items = reached([root], lambda it: [] if isinstance(it, tf.data.Dataset) else None)
    with ExitStack() as undo:
        for item in items:
            if isinstance(item, np.random.Generator):
                generator = item.bit_generator
                undo.callback(setattr, generator, "state", copy.deepcopy(generator.state))
            elif isinstance(item, np.random.RandomState):
                undo.callback(item.set_state, item.get_state(legacy=False))
            elif isinstance(item, types.FunctionType) and is_own(item):
                undo.callback(_put_back, item.__globals__, dict(item.__globals__))
                for cell in item.__closure__ or ():
                    with suppress(ValueError):  # It is empty.
                        undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
            elif isinstance(item, type) and is_own(item):
                undo.callback(_put_back_class, item, dict(vars(item)))
            elif is_own(item) and hasattr(item, "__dict__"):
                undo.callback(_put_back, vars(item), dict(vars(item)))
        yield items


def _put_back(space: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in space.keys() - saved.keys():
        del space[name]
    space.update(saved)


def _put_back_class(kind: type, saved: dict[str, Any]) -> None:
    for name, value in dict(vars(kind)).items():
        if name not in saved:
            delattr(kind, name)
        elif value is not saved[name]:
            setattr(kind, name, saved[name])
