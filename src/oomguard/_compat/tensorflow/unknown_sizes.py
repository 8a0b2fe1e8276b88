"""Noticing where a user's code reads a size that its trace leaves open."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import tensorflow as tf

from oomguard._patching import all_of, intercepted
from oomguard._types import Function

FRAMEWORKS = frozenset(["keras", "oomguard", "tensorflow", "tf_keras", "transformers"])
"""The packages whose code computes the same, whether it is traced and whatever sizes it sees."""

_READERS = "__eq__", "__getitem__", "__iter__", "as_list", "is_fully_defined", "num_elements"
_GO_BETWEENS = __name__, "oomguard._patching", "tensorflow.python.autograph"


@contextmanager
def unknown_sizes_read(*, answer: int | None = None) -> Iterator[list[tf.TensorShape]]:
    """Yields the shapes of which the user's code has been told something that a size would change.

    Args:
        answer: What that code is told in place of each unknown size.
    """
    shapes: list[tf.TensorShape] = []

    def read(original: Function, shape: tf.TensorShape, *arguments: Any) -> Any:
        result = original(shape, *arguments)
        if None not in (shape._dims or ()) or not _is_users(inspect.currentframe()):
            return result
        filled = tf.TensorShape([(answer or 1) if it is None else it for it in shape._dims])
        other = original(filled, *arguments)
        # A shape that is compared with another may equal it at some other size.
        if isinstance(result, bool) or repr(other) != repr(result):
            shapes.append(shape)
        return other if answer else result

    with all_of(intercepted(tf.TensorShape, name, read) for name in _READERS):
        yield shapes


def _is_users(frame: FrameType | None) -> bool:
    """Whether the user's code has made this call: directly, or through AutoGraph or `int_shape`."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if not (module.startswith(_GO_BETWEENS) or frame.f_code.co_name == "int_shape"):
            return module.partition(".")[0] not in FRAMEWORKS
        frame = frame.f_back
    return False
