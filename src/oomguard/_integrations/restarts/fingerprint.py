"""A digest of Python objects, tensors, traced functions and data sets, by what they hold."""

import hashlib
import io
import os
import re
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from oomguard._compat.tensorflow import contents, pipelines
from oomguard._compat.tensorflow.replicas import copies_of
from oomguard._graph.digest import array_digest, graph_digest
from oomguard._graph.objects import is_variable, names_in, reached
from oomguard._integrations.restarts.files import portable
from oomguard._types import Nest

# The memory plan decides the devices, and Keras 2 numbers its seeds by how often it has traced.
_IGNORED = ("device", "seed", "seed2")
_BY_REPR = (complex, range, slice, np.dtype, np.generic, tf.DType, tf.TensorShape, tf.TypeSpec)
# A number such as 0.001 or 1000 is a setting. One as long as a date or a process id is not.
_PATH_OR_STAMP = re.compile(r"^(?![-+]?\d{0,4}(\.\d*)?([eE][-+]?\d+)?$).*(/|\d{3})", re.S)
_STARTED = psutil.Process().create_time() - 60  # The system knows it only roughly.


class Fingerprint:
    """What `roots` hold. Variables count by shape and type.

    Args:
        opaque: Objects that count by their type alone.
        writes_files: Whether to leave out strings that look like the paths or names of outputs.

    Attributes:
        items: The objects that were found.
        seeds: Those of shuffles that draw a new order for each epoch. `digest` leaves them out.
        reads_files: Whether a TensorFlow operation reads files whose paths it may put together.
    """

    def __init__(
        self, roots: Iterable[object], opaque: Iterable[object] = (), *, writes_files: bool = False
    ) -> None:
        self.seeds: list[int] = []
        self.reads_files = False
        self._writes_files = writes_files
        self._parts: dict[int, tuple[object, list[Any]]] = {id(it): (it, []) for it in opaque}
        self.items = reached(roots, self._expand)

    @property
    def code(self) -> list[types.CodeType]:
        return [item for item in self.items if isinstance(item, types.CodeType)]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for item in self.items:
            digest.update(ascii(self._token(item)).encode() + b"\n")
        if {"environ", "getenv"} & (names := names_in(self.items)):
            settings = [self._token(os.environ[it]) for it in sorted(names & os.environ.keys())]
            digest.update(ascii(settings).encode())
        return digest.hexdigest()

    def strings(self) -> Iterator[tuple[str, bool]]:
        """Yields each string, and whether it is alone rather than an element of an array."""
        for item in self.items:
            if isinstance(item, str | bytes | os.PathLike):
                yield os.fsdecode(item), True
            elif isinstance(item, np.ndarray) and item.dtype.kind in "SU":
                yield from ((os.fsdecode(it), False) for it in item.flat)
            elif isinstance(item, np.ndarray) and item.dtype.hasobject:
                texts = (it for it in item.flat if isinstance(it, str | bytes | os.PathLike))
                yield from ((os.fsdecode(it), item.size == 1) for it in texts)

    def _token(self, item: Any) -> object:
        if isinstance(item, str | bytes | os.PathLike):
            text = os.fsdecode(item)
            return "" if self._writes_files and _PATH_OR_STAMP.search(text) else portable(text)
        if isinstance(item, tf.TensorSpec):  # Without its name.
            return item.shape, item.dtype
        if item is None or isinstance(item, (int, float, *_BY_REPR)):
            return "now" if isinstance(item, float) and _is_clock_reading(item) else item
        if isinstance(item, types.CodeType):
            return item.co_code, item.co_names
        if is_variable(item):
            return tuple(item.shape or ()), str(item.dtype)
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            return item.shape, array_digest(np.fromiter(map(self._element, item.flat), object))
        if isinstance(item, np.ndarray):
            return array_digest(item)
        is_definition = isinstance(item, type | types.ModuleType) or not hasattr(item, "__dict__")
        is_named = is_definition or isinstance(item, types.FunctionType | np.ufunc)
        return getattr(item, "__name__", type(item).__name__) if is_named else type(item).__name__

    def _element(self, item: object) -> object:
        is_leaf = isinstance(item, str | bytes | int | float | np.ndarray)
        return self._token(item) if is_leaf else Fingerprint([item]).digest()

    def _expand(self, item: Any) -> list[Any] | None:
        if id(item) not in self._parts and (parts := self._parts_of(item)) is not None:
            self._parts[id(item)] = item, parts
        return self._parts[id(item)][1] if id(item) in self._parts else None

    def _parts_of(self, item: Any) -> list[Any] | None:
        if isinstance(item, type | types.ModuleType):
            return None
        if isinstance(item, tf.data.Dataset):
            return self._parts_of_dataset(item)
        if isinstance(item, tf.types.experimental.ConcreteFunction):
            return self._parts_of_function(item)
        if isinstance(item, tf.RaggedTensor | tf.SparseTensor):
            return list(tf.nest.flatten(item, expand_composites=True))
        if isinstance(item, tf.Tensor) and not tf.is_symbolic_tensor(item):
            if item.dtype == tf.variant:
                graph = contents.dataset_graph(item)
                return self._parts_of_graph(graph) if graph else []
            return [] if item.dtype == tf.resource else [contents.as_array(item)]
        if hasattr(type(item), "iloc"):  # pandas
            columns = item.items() if item.ndim == 2 else [("", item)]
            return [part for name, column in columns for part in (str(name), column.to_numpy())]
        if hasattr(type(item), "tocoo"):  # SciPy
            return [(matrix := item.tocoo()).shape, matrix.row, matrix.col, matrix.data]
        if isinstance(item, np.lib.npyio.NpzFile):
            return [item.zip and item.zip.filename]
        if isinstance(item, io.BufferedReader | io.TextIOWrapper):
            return [item.name] if getattr(item, "mode", None) in ("r", "rb") else []
        if type(item).__module__.startswith("h5py") and hasattr(item, "file"):
            return [item.file.filename, item.name] if item else []
        return [] if isinstance(item, (np.ndarray, os.PathLike, *_BY_REPR)) else None

    def _parts_of_dataset(self, dataset: tf.data.Dataset) -> list[Any]:
        arguments = pipelines.arguments_of(dataset)
        if arguments.get("_reshuffle_each_iteration"):
            self.seeds += [int(arguments.pop(name)) for name in ("_seed", "_seed2")]
        self.reads_files |= "Load" in type(dataset).__name__
        return [part for pair in sorted(arguments.items()) for part in pair]

    def _parts_of_function(self, function: Any) -> list[Any]:
        graph = function.graph
        definition = graph.as_graph_def()
        lookups = (it.attr for it in contents.nodes_of(definition) if it.op == "LookupTableFindV2")
        kinds = sorted({(it["Tin"].type, it["Tout"].type) for it in lookups})
        variables = {id(it.handle): it for it in copies_of(graph.variables)}

        def captured(tensor: tf.Tensor) -> object:
            if id(tensor) in variables:
                return variables[id(tensor)]
            return contents.table_entries(tensor, kinds) if tensor.dtype == tf.resource else tensor

        parts = self._parts_of_graph(definition, graph.inputs, graph.outputs)
        return [*parts, *map(captured, function.captured_inputs)]

    def _parts_of_graph(self, definition: Any, inputs: Nest = (), outputs: Nest = ()) -> list[Any]:
        nodes = contents.nodes_of(definition)
        parts: list[Any] = [graph_digest(definition, inputs, outputs, _IGNORED)]
        if any(it.op == "ReadFile" or re.search("Record|TextLine|CSV", it.op) for it in nodes):
            self.reads_files = True
            constants = (it.attr["value"].tensor for it in nodes if it.op == "Const")
            texts = {text for it in constants for text in it.string_val}
            parts += sorted(filter(os.path.exists, texts))
        return [*parts, *contents.python_functions(definition)]


def _is_clock_reading(value: float) -> bool:
    """Whether it looks like a time that the script has noted, which is no setting."""
    age = time.time() - _STARTED
    is_uptime = value > 60 and round(value, 2) != value and 0 <= time.monotonic() - value <= age
    return is_uptime or 0 <= time.time() - value <= age
