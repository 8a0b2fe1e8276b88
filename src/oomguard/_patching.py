"""Replacing an attribute for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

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
