"""Putting Keras objects back as they were, after tracing has built or changed them."""

import functools
import random
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from oomguard._compat.keras.sizing import is_keras_object

_LIBRARIES = ("keras", "tf_keras", "tensorflow", "numpy")
_WITH_STATE = (tf.__internal__.tracking.Trackable, threading.local, weakref.WeakKeyDictionary)


class ObjectState:
    """The attributes and containers of every Keras object that `roots` lead to.

    Tensors and variables are referred to, never copied.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._undo: list[Callable[[], object]] = []
        for item in reachable(roots):
            if isinstance(item, random.Random):
                self._undo.append(functools.partial(item.setstate, item.getstate()))
            elif issubclass(type(item), list):
                self._undo.append(functools.partial(_restore_list, item, list.copy(item)))
            elif issubclass(type(item), dict):
                self._undo.append(functools.partial(_restore_dict, item, list(dict.items(item))))
            elif issubclass(type(item), set):
                self._undo.append(functools.partial(_restore_set, item, set.copy(item)))

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def reachable(roots: Iterable[object]) -> Iterator[Any]:
    """Yields each object that `roots` lead to through Keras objects, containers and closures."""
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        if type(item) in weakref.ProxyTypes:  # Once its object is gone, even `isinstance` raises.
            continue
        if id(item) not in seen and not isinstance(item, str | int | float | None):
            seen[id(item)] = item
            yield item
            pending += _parts(item)


def _parts(item: Any) -> list[object]:
    kind = type(item)
    if kind is types.FunctionType:
        return _names_used(item)
    if kind is types.MethodType:
        return [item.__func__, vars(item.__self__) if hasattr(item.__self__, "__dict__") else None]
    if kind is functools.partial:
        return [item.func, item.args, item.keywords]
    parts: list[object] = []
    if issubclass(kind, dict):
        parts += dict.values(item)
    elif issubclass(kind, list):
        parts += list.copy(item)
    elif issubclass(kind, tuple | set):
        parts += item
    elif isinstance(item, dict | tuple):  # TensorFlow's tracking proxies
        parts.append(getattr(item, "__wrapped__", None))
    elif tf.is_tensor(item):
        return []
    if isinstance(item, _WITH_STATE) or is_keras_object(item):
        parts.append(getattr(item, "__dict__", None))
    return parts


def _names_used(function: types.FunctionType) -> list[object]:
    """A builder may use a layer or an optimizer that was made outside it."""
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        return []
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # An empty cell is a name not yet assigned.
            used.append(cell.cell_contents)
    return [*used, function.__defaults__, function.__kwdefaults__]


# Keras' containers track or refuse changes, so these go through the built-in types.


def _restore_list(items: list[Any], saved: list[Any]) -> None:
    list.__setitem__(items, slice(None), saved)


def _restore_set(items: set[Any], saved: set[Any]) -> None:
    set.intersection_update(items, saved)
    set.update(items, saved)


def _restore_dict(items: dict[Any, Any], saved: list[tuple[Any, Any]]) -> None:
    base: Any = next(
        kind for kind in type(items).__mro__ if kind.__name__ in ("OrderedDict", "dict")
    )
    for key in dict.keys(items) - {key for key, _ in saved}:
        base.__delitem__(items, key)
    for key, value in saved:
        base.__setitem__(items, key, value)
