"""Identifying a `fit` by what it computes, so that only the same job resumes from its backup."""

import dis
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any

import tensorflow as tf

from oomguard._compat.keras import backups, models
from oomguard._compat.tensorflow.contents import as_array
from oomguard._graph.digest import array_digest, digest_of
from oomguard._graph.objects import is_variable, names_in
from oomguard._integrations.restarts.files import DataFiles
from oomguard._integrations.restarts.fingerprint import Fingerprint
from oomguard._integrations.restarts.folder import State
from oomguard._integrations.restarts.step import trace_steps
from oomguard._integrations.restarts.variables import COUNTER, METRIC, variables_of
from oomguard._types import Callback, Model

_DATA = ("x", "y", "sample_weight", "validation_data")
_NOT_SETTINGS = (*_DATA, "callbacks", "verbose", "max_queue_size", "use_multiprocessing", "workers")
_DIFFERENCES = {
    "data": "other data",
    "model": "another model, loss, optimizer or metrics",
    "settings": "other arguments or callbacks",
    "start": "other initial weights or seeds",
}
_STEERING = re.compile(
    r"assign\w*|scatter_\w+|(batch_)?set_value|(set|load)_weights|stop_training|"
    r"apply_gradients|train_on_batch|finalize_variable_values|make_train_function|reset_states?"
)


class EarlierDigests:
    """Gives an object that only `fit`s have changed the digest that it had before the first.

    A restarted script skips those `fit`s, so there a generator is still at its beginning.
    """

    def __init__(self) -> None:
        self._digests: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()

    def recall(self, root: object, digest: str) -> str:
        with suppress(TypeError, KeyError):
            before, after = self._digests[root]
            return before if digest == after or isinstance(root, Iterator) else digest
        return digest

    def remember(self, root: object, before: str, after: str) -> None:
        with suppress(TypeError):  # A tuple or an array cannot be a key.
            self._digests[root] = before, after


class Job:
    """One call of `fit`, as it is about to begin.

    Attributes:
        arguments: Those to call `fit` with.
        callbacks: The script's, and Keras' `History`.
        digests: The fields of `State` that identify the job.
        files: Those that its data comes from.
        step: What tracing its steps has shown.
    """

    def __init__(
        self,
        model: Model,
        arguments: dict[str, Any],
        callbacks: Sequence[Callback],
        memory: EarlierDigests,
        folder: Path,
    ) -> None:
        self.model, self.callbacks, self._memory = model, callbacks, memory
        self._changing: list[tuple[object, str, Callable[[], Fingerprint]]] = []
        self._opaque = [*models.layers_of(model), *models.optimizers_of(model)]
        self.files, self._loaders = DataFiles(folder), set[CodeType]()
        self._seeds: list[int] = []
        self._of_data: list[tf.Variable] = []
        data = [self._data(arguments.get(name)) for name in _DATA]
        settings = self._settings(arguments)
        self.step, self.arguments = trace_steps(model, arguments)
        scalars, values = self._values()
        self.digests: dict[str, Any] = {
            "model": digest_of(self.step.digest or self._model_as_objects(), scalars),
            "data": digest_of(data),
            "settings": settings,
            "start": digest_of(values, self.step.initializers, self._seeds),
        }

    def variables(self) -> dict[str, Any]:
        """Returns what a backup saves, by key."""
        return variables_of(self.model, [*self.step.variables, *self._of_data])

    def difference_from(self, state: State, *, ignore_start: bool) -> str | None:
        """Says how the job that wrote `state` differs from this one, if it does."""
        for name, words in _DIFFERENCES.items():
            if getattr(state, name) != self.digests[name] and not (
                ignore_start and name == "start"
            ):
                return f"its backup is of a job with {words}"
        path = self.files.changed_since(state.files)
        return path and f"{path!r} has changed since its backup"

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Notes the files that the `fit` in the block reads, and the objects that it changes."""
        with self.files.added_as_read_by(self._loaders):
            yield
        for root, before, look in self._changing:
            self._memory.remember(root, before, look().digest())

    def _digest(self, root: object, found: Fingerprint, look: Callable[[], Fingerprint]) -> str:
        """Returns the digest of an object that has code, with which a `fit` may change it."""
        digest = self._memory.recall(root, found.digest())
        self._changing.append((root, digest, look))
        return digest

    def _data(self, data: object) -> str:
        def look() -> Fingerprint:
            return Fingerprint([data], opaque=[self.model])

        found = look()
        self._seeds += found.seeds
        self._loaders.update(found.code)
        self._of_data += backups.components(filter(is_variable, found.items))
        for text, is_alone in found.strings():
            self.files.add([text], with_folders=False)
            if is_alone and found.reads_files:
                self.files.add_all_below(text)
        has_code = found.code or isinstance(data, Iterator) or hasattr(data, "on_epoch_end")
        return self._digest(data, found, look) if has_code else found.digest()

    def _settings(self, arguments: dict[str, Any]) -> str:
        given = sorted((key, it) for key, it in arguments.items() if key not in _NOT_SETTINGS)
        parts = [Fingerprint(given).digest(), str(models.steps_per_call(self.model))]
        parts += [type(it).__name__ for it in self.callbacks if backups.has_state(it)]
        data = [arguments["x"]] if hasattr(arguments.get("x"), "on_epoch_end") else []
        for callback in self.callbacks:

            def look(callback: Callback = callback) -> Fingerprint:
                return Fingerprint([callback], [*self._opaque, *data], writes_files=True)

            found = look()
            holds_data = any(item is it for it in data for item in found.items)
            if backups.is_known_to_steer(callback) or holds_data or _steers(found):
                parts.append(self._digest(callback, found, look))
        return digest_of(parts)

    def _model_as_objects(self) -> str:
        """Stands in for the trace of a step that has none."""

        def look() -> Fingerprint:
            return Fingerprint([self.model, list(map(_wiring, models.layers_of(self.model)))])

        replicas = self.model.distribute_strategy.num_replicas_in_sync
        return digest_of(self._digest(self.model, look(), look), replicas)

    def _values(self) -> tuple[list[str], list[str]]:
        """Returns digests of the scalars, such as a learning rate, and of the other variables."""
        scalars, others = list[str](), list[str]()
        used = set(map(id, self.step.variables))
        for key, it in self.variables().items():
            # Reading data ahead advances its random states by chance.
            is_incidental = key.startswith((METRIC, COUNTER)) and id(it) not in used
            if isinstance(it, tf.Variable) and not is_incidental:
                is_setting = it.shape.rank == 0 and it.dtype.is_floating and not it.trainable
                (scalars if is_setting else others).append(array_digest(as_array(it)))
        return scalars, others


def _steers(callback: Fingerprint) -> bool:
    """Whether a callback's code may change the training, as opposed to watching it."""
    names = names_in(callback.items)
    if any(map(_STEERING.fullmatch, names)) or {"model", "compile"} <= names:
        return True
    for code in callback.code:
        steps = list(dis.get_instructions(code))
        for load, first, second in zip(steps, steps[1:], steps[2:], strict=False):
            # One instruction may load two names.
            target = load.argval[-1] if load.opname.count("FAST") > 1 else load.argval
            sets_item = first.argval == "update" or second.opname == "STORE_SUBSCR"
            is_shared = load.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or target == "logs"
            if (
                (first.opname == "STORE_ATTR" and target != "self")
                or (first.opname == "STORE_DEREF" and first.argval in code.co_freevars)
                or first.opname == "STORE_GLOBAL"
                or (sets_item and is_shared)
            ):
                return True
    return False


def _wiring(layer: Any) -> object:
    """Returns which layers of a functional model feed which, by their positions."""
    with suppress(Exception):  # Other layers have no such config.
        entries = layer.get_config()["layers"]
        positions = {entry["name"]: position for position, entry in enumerate(entries)}
        leaves = tf.nest.flatten([entry["inbound_nodes"] for entry in entries])
        return [positions.get(leaf, leaf) for leaf in leaves]
    return None
