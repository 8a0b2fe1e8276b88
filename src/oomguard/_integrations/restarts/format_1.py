"""Whether a backup of format 1 can be resumed. Its digests cover settings, and samples of data."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.keras import backups, models
from oomguard._graph.objects import is_plain
from oomguard._integrations.restarts.folder import State
from oomguard._integrations.restarts.identity import Job
from oomguard._messages import Caveat, caveat
from oomguard._types import Callback, Model, Nest

_ARGUMENTS = ("batch_size", "epochs", "initial_epoch", "steps_per_epoch", "validation_split")
_SAMPLED_ROWS = 16


def why_not_resume(job: Job, state: State) -> str | None:
    if state.model != _model_digest(job.model, job.arguments, job.callbacks):
        return "its backup is of another model or other settings"
    if state.data != _data_digest((job.arguments.get("x"), job.arguments.get("y"))):
        return "its backup is of other data"
    written = [it.name for it in _left_out(job) if id(it.handle) in job.step.written]
    lacking = [*backups.layers_saved_otherwise(job.model), *written]
    return f"its backup is of format 1, which cannot restore `{lacking[0]}`" if lacking else None


def caveats(job: Job) -> list[Caveat]:
    """Names a variable that the step only reads, and that a callback may have changed."""
    return [caveat("resumed-state", name=it.name.removesuffix(":0")) for it in _left_out(job)[:1]]


def _left_out(job: Job) -> list[tf.Variable]:
    saved = {id(it.handle) for it in backups.variables_in_format_1(job.model)}
    return [it for it in job.step.variables if id(it.handle) not in saved]


def _model_digest(model: Model, arguments: Mapping[str, Any], callbacks: Sequence[Callback]) -> str:
    """Covers the layers, the optimizers, the loss, and the settings of this `fit`."""
    # A model's own config repeats those of its layers.
    layers = [layer for layer in models.layers_of(model) if not hasattr(layer, "layers")]
    described = [
        type(model).__name__,
        [_settings(part) for part in (*layers, *models.optimizers_of(model))],
        [tuple(weight.shape) for weight in models.weights_of(model)] if model.built else None,
        [_settings(loss) for loss in tf.nest.flatten(getattr(model, "loss", None))],
        [str(arguments.get(name)) for name in _ARGUMENTS],
        [type(callback).__name__ for callback in callbacks],
    ]
    return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()


def _data_digest(data: Nest) -> str | None:
    """Covers the shape of each array, and a few of its rows. None if there are no arrays."""
    digest, is_empty = hashlib.sha256(), True
    for array in tf.nest.flatten(data):
        if isinstance(array, np.ndarray | tf.Tensor) or hasattr(array, "iloc"):
            rows = np.asarray(array[:: max(len(array) // _SAMPLED_ROWS, 1)])
            content = str(rows.tolist()).encode() if rows.dtype.hasobject else rows.tobytes()
            digest.update(str(tuple(array.shape)).encode() + content)
            is_empty = False
    return None if is_empty else digest.hexdigest()


def _settings(part: Any) -> object:
    """Returns a part's kind and plain settings. Not its name, which Keras numbers as it goes."""
    if is_plain(part):
        return part
    config = {}
    with suppress(Exception):  # A script's own class may have no config, or one that fails.
        config = {key: value for key, value in part.get_config().items() if is_plain(value)}
    config.pop("name", None)
    return getattr(part, "__name__", type(part).__name__), config
