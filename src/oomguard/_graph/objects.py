"""Listing the Python objects that a part of a job depends on, in the same order in any process.

The walk follows the script's code to the globals, closures and attributes that it names. It does
not follow the code of installed packages, whose caches and loggers differ from run to run.
"""

import dis
import functools
import gc
import inspect
import re
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

import tensorflow as tf

from oomguard._compat.keras.sizing import is_keras_object
from oomguard._compat.keras.version import is_from_keras

Expand = Callable[[Any], list[Any] | None]
"""Returns the parts of an object, or None to leave it to the walk."""

_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "numpy", "oomguard")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Among the attributes of Keras' objects: those that are settings, and those that never are.
_SETTING = re.compile(r"[a-z]\w*|_(user_|fn|dtype_policy|filepaths)\w*")
_INCIDENTAL = re.compile(r"\w*(name|names|_function)|_?(model|params|history|seed|verbose|path)")
_KERAS_SETS = ("model", "params", "history", "name")
_HOLDERS = ("Layer", "Metric", "Module", "SeedGenerator", "RandomGenerator", "LossScale")
_LAZY_MAPPINGS = ("dbm", "h5py", "numpy", "os", "shelve", "zarr")  # Files, and the environment.
TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


def reached(roots: Iterable[object], expand: Expand = lambda _: None) -> list[Any]:
    """Returns `roots` and all that they lead to, depth first.

    The keys of dictionaries and the names of attributes are listed as strings. An object that
    comes up again is listed as its number.
    """
    roots, names = list(roots), set[str]()
    while True:  # Code names attributes, which lead to more code.
        items = list(_walk(roots, names, expand))
        if (found := names_in(items)) <= names:
            return items
        names |= found


def names_in(items: Iterable[object]) -> set[str]:
    """Returns the names that the code among `items` uses, as identifiers or in quotes."""
    code = (item for item in items if isinstance(item, types.CodeType))
    return {name for it in code for name in (*it.co_names, *it.co_consts) if isinstance(name, str)}


def is_plain(value: object) -> bool:
    """Whether `value` is a constant that reads the same in every process."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str)


def is_variable(item: object) -> bool:
    kinds = type(item).__mro__
    return isinstance(item, tf.Variable) or any(
        kind.__name__ in ("Variable", "KerasVariable") and is_from_keras(kind) for kind in kinds
    )


def is_own(item: object) -> bool:
    """Whether a module, class or function, or an object's class, is not of an installed package."""
    return _origin_of(item) == "script"


def _walk(roots: list[object], names: Collection[str], expand: Expand) -> Iterator[Any]:
    seen: dict[int, tuple[int, object]] = {}
    pending = roots[::-1]
    while pending:
        item = pending.pop()
        if item is None or isinstance(item, int | float | str | bytes):
            yield item
        elif id(item) in seen:
            yield f"@{seen[id(item)][0]}"
        else:
            seen[id(item)] = len(seen), item
            yield item
            if (parts := expand(item)) is None:
                parts = []
                with suppress(Exception):  # A proxy may refuse to be looked at.
                    parts = _parts(item, names)
            pending += [*reversed(parts), len(parts)]


def _parts(item: Any, names: Collection[str]) -> list[Any]:
    if isinstance(item, Mapping):
        is_lazy = type(item).__module__.partition(".")[0] in _LAZY_MAPPINGS
        return [] if is_lazy else [part for pair in item.items() for part in pair]
    if isinstance(item, list | tuple | deque):
        return list(item)
    if isinstance(item, set | frozenset):
        return sorted(filter(is_plain, item), key=repr)
    if isinstance(item, types.CodeType):
        return list(item.co_consts)
    if isinstance(item, types.FunctionType):
        return _parts_of_function(item)
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, types.GeneratorType):
        frame = item.gi_frame
        return (
            [dict(frame.f_locals), *_code_and_globals(item.gi_code, frame.f_globals)]
            if frame
            else []
        )
    if isinstance(item, types.ModuleType):
        return _named(vars(item), names.__contains__) if is_own(item) else []
    if isinstance(item, type):
        return _parts_of_class(item, names)
    if is_variable(item) or tf.is_tensor(item) or type(item).__name__ == "KerasTensor":
        return []
    if isinstance(item, Iterator) and type(item).__module__ in ("builtins", "itertools"):
        return gc.get_referents(item)
    if isinstance(item, tf.types.experimental.GenericFunction):
        return [item.python_function]
    return [type(item), *_attributes(item, names)]


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    closure = [it.cell_contents for it in function.__closure__ or () if _is_filled(it)]
    if _origin_of(function) == "framework":  # It may wrap a function of the script.
        return [it for it in closure if callable(it) or not is_plain(it)]
    code = _code_and_globals(function.__code__, function.__globals__)
    return [*code, *closure, function.__defaults__, function.__kwdefaults__]


def _is_filled(cell: types.CellType) -> bool:
    """An empty cell is a name not yet assigned."""
    return cell != types.CellType()


def _code_and_globals(code: types.CodeType, space: dict[str, Any]) -> list[Any]:
    origin = _origin(space.get("__name__", ""))
    if origin != "script":
        return [code] if origin == "package" else []
    return [code, *_named(space, _globals_used(code).__contains__)]


@functools.cache
def _globals_used(code: types.CodeType) -> set[str]:
    own = {it.argval for it in dis.get_instructions(code) if it.opname.endswith("_GLOBAL")}
    inner = (it for it in code.co_consts if isinstance(it, types.CodeType))
    return own.union(*map(_globals_used, inner))


def _parts_of_class(kind: type, names: Collection[str]) -> list[Any]:
    """What `__init__` does shows in the attributes of the instance."""
    is_for_keras = any(map(is_from_keras, kind.__mro__))
    if not (is_own(kind) or (is_for_keras and _origin_of(kind) == "package")):
        return []
    members = vars(kind)

    def counts(name: str) -> bool:
        is_method = isinstance(members[name], types.FunctionType | property)
        is_function = is_method or hasattr(members[name], "python_function")
        return name != "__init__" and (is_function or (name in names and name[:2] != "__"))

    return [*kind.__bases__, *_named(members, counts)]


def _attributes(item: Any, names: Collection[str]) -> list[Any]:
    kind: Any = type(item)
    attributes = {it: getattr(item, it, None) for it in getattr(kind, "__slots__", ())}
    attributes |= getattr(item, "__dict__", {})
    # A wrapper's function, what scikit-learn has fitted, and `from_generator`'s argument.
    telling = {it for it in attributes if it in names or it[-1:] == "_" or it == "_generator"}
    telling -= {"__dict__", "__weakref__", "__doc__"}
    if not _holds_variables(item) and not is_keras_object(item):
        return _named(attributes, telling.__contains__)
    parameters, is_keras = _parameters(kind), is_from_keras(kind)

    def is_setting(name: str) -> bool:
        is_given = name.lstrip("_") in parameters or (is_keras and _SETTING.fullmatch(name))
        return bool(name in telling or is_given) and not _is_incidental(name, is_keras)

    # The variables come first, so that their order does not depend on which names are in use.
    holders = _holders_in(attributes[name] for name in sorted(attributes))
    return [*holders, *_named(attributes, is_setting)]


def _is_incidental(name: str, is_keras: bool) -> bool:
    return bool(_INCIDENTAL.fullmatch(name)) and (is_keras or name.lstrip("_") in _KERAS_SETS)


def _holders_in(values: Iterable[Any]) -> Iterator[Any]:
    """Yields the variables, and the objects that may have some, among nested `values`."""
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from _holders_in(value.values() if isinstance(value, dict) else value)
        elif is_variable(value) or _holds_variables(value):
            yield value


def _holds_variables(item: object) -> bool:
    kind = type(item)
    tensorflow = issubclass(kind, (tf.Module, tf.random.Generator, *TABLES))
    is_keras = any(is_from_keras(it) and it.__name__ in _HOLDERS for it in kind.__mro__)
    return tensorflow or is_keras or hasattr(kind, "apply_gradients")


@functools.cache
def _parameters(kind: type) -> frozenset[str]:
    """Returns the names of the arguments that Keras' classes among the ancestors take."""
    constructors = (vars(it).get("__init__") for it in kind.__mro__ if is_from_keras(it))
    return frozenset(name for it in constructors if it for name in inspect.signature(it).parameters)


def _named(space: Mapping[str, Any], counts: Callable[[str], bool]) -> list[Any]:
    return [part for name in sorted(filter(counts, list(space))) for part in (name, space[name])]


def _origin_of(item: object) -> str:
    if isinstance(item, types.FunctionType):
        return _origin(item.__globals__.get("__name__", ""))
    if isinstance(item, types.ModuleType):
        return _origin(item.__name__)
    return _origin((item if isinstance(item, type) else type(item)).__module__)


@functools.cache
def _origin(module: str) -> Literal["script", "package", "framework"]:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if package in _FRAMEWORKS:
        return "framework"
    if "site-packages" in file or "dist-packages" in file:
        return "package"
    is_standard = package in sys.stdlib_module_names and not file
    return "framework" if is_standard or file.startswith(_STANDARD_LIBRARY) else "script"
