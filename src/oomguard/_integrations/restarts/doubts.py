"""What a backup cannot restore: random draws, and the position in a stream of data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from oomguard._compat.keras import backups, models
from oomguard._compat.keras.version import is_from_keras, keras_of
from oomguard._compat.tensorflow.graphs import operation_types
from oomguard._compat.tensorflow.pipelines import pipeline_steps
from oomguard._graph.operations import RANDOM
from oomguard._ir.effects import is_log
from oomguard._messages import Caveat, caveat
from oomguard._runtime.read import may_have_outside_effect
from oomguard._types import Model

# Skipping a batch takes as long as making it, so a long run does not catch up.
_MOST_SKIPPED = 10_000
_UNREPEATABLE = ("Shuffle", "Random", "Rng", "PyFunc", "Generator", "DataService")


def data_caveats(model: Model, arguments: Mapping[str, Any]) -> Iterator[Caveat]:
    """Yields why the epochs of a new process may see other batches."""
    x = arguments.get("x")
    if isinstance(x, tf.data.Dataset):
        if not _is_repeatable(x):
            yield caveat("resumed-data", reason="the data set shuffles, draws or runs Python code")
    elif isinstance(x, Iterator):
        yield caveat("resumed-data", reason="a generator starts from its beginning")
    elif arguments.get("shuffle", True):
        yield caveat("resumed-data", reason="the order of a shuffle is not restored")
    elif isinstance(x, keras_of(model).utils.Sequence) and not is_from_keras(x.on_epoch_end):
        yield caveat("resumed-data", reason="what `on_epoch_end` did to the data is not restored")


def catch_up(
    model: Model, arguments: Mapping[str, Any], epochs_done: int
) -> tuple[dict[str, Any], list[Caveat]]:
    """Returns the arguments for `fit` that skip the batches already trained on, and caveats.

    With `steps_per_epoch`, each epoch continues the data where the last one stopped.
    """
    x, steps = arguments.get("x"), arguments.get("steps_per_epoch") or 0
    lost = [caveat("resumed-data", reason="the position in the data is not restored")]
    is_whole = _is_read_whole(arguments.get("validation_data"), arguments.get("validation_steps"))
    caveats = [] if is_whole else lost
    if _is_read_whole(x, steps):
        return {}, caveats
    if (
        isinstance(x, tf.data.Dataset)
        and x.cardinality() == tf.data.INFINITE_CARDINALITY
        and steps * epochs_done <= _MOST_SKIPPED
        and steps % models.steps_per_call(model) == 0
        and _is_repeatable(x)
    ):
        return {"x": x.skip(steps * epochs_done)}, caveats
    return {}, lost


def step_caveats(model: Model, graph: tf.Graph | None, saved: Iterable[Any]) -> Iterator[Caveat]:
    """Yields why the training step of a new process may compute something else."""
    if graph and (types := operation_types(graph)):
        handles = {id(it.handle) for it in saved if isinstance(it, tf.Variable)}
        unsaved = [it for it in backups.components(graph.variables) if id(it.handle) not in handles]
        names = [it.name.removesuffix(":0") for it in unsaved[:1]]
        # An iterator or Python code within the step starts afresh. Tables are backed up.
        effects = (it for it in types if may_have_outside_effect(it) and "Table" not in it)
        names = names or ["train_step"] * any(not is_log(it) for it in effects)
        may_draw = any(map(RANDOM.fullmatch, types))
    else:  # An eager step cannot be looked into.
        names = ["train_step"] if models.overrides(model, "train_step") else []
        may_draw = True
    yield from (caveat("resumed-state", name=name) for name in names)
    if may_draw:
        yield caveat("resumed-draws")


def _is_repeatable(dataset: tf.data.Dataset) -> bool:
    steps = pipeline_steps(dataset)
    words = (word in step and "Stateless" not in step for step in steps for word in _UNREPEATABLE)
    return not (any(words) or any(map(RANDOM.fullmatch, steps)))


def _is_read_whole(data: Any, steps: int | None) -> bool:
    if not steps or data is None:
        return True
    if isinstance(data, tf.data.Dataset):
        return bool(data.cardinality() == steps)
    return hasattr(data, "on_epoch_end") and hasattr(data, "__len__") and len(data) == steps
