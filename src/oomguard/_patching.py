"""Replacing an attribute for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Sets `owner.name` on a class, module or instance, then puts back exactly what was there.

    Instances are changed through their `__dict__`, out of sight of Keras' attribute tracking.
    """
    original = vars(owner).get(name, _ABSENT)
    _store(owner, name, replacement)
    try:
        yield
    finally:
        _store(owner, name, original)


@contextmanager
def intercepted(owner: object, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Routes this thread's calls of `owner.name` through `handler(original, *args, **kwargs)`.

    Other threads, and anything that kept a reference past the block, get the original.
    """
    original = getattr(owner, name)
    thread: int | None = threading.get_ident()

    def route(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    # AutoGraph would otherwise rewrite the handler along with the user's code that calls it.
    route.autograph_info__ = None  # type: ignore[attr-defined]
    try:
        with patched(owner, name, route):
            yield
    finally:
        thread = None


def _store(owner: object, name: str, value: object) -> None:
    if not isinstance(owner, type):
        if value is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
