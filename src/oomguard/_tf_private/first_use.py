"""The last moment at which TensorFlow's devices can still be chosen."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tensorflow.python.client import device_lib, session
from tensorflow.python.eager import context

from oomguard._patching import patched

# Every way of listing or creating devices passes through one of these.
_DOORS = (
    (context.Context, "_initialize_physical_devices"),
    (context.Context, "ensure_initialized"),
    (session.BaseSession, "__init__"),
    (device_lib, "list_local_devices"),
)


def before_devices_are_used(action: Callable[[], object]) -> None:
    """Calls `action` once, just before TensorFlow first looks at its devices."""
    patches = ExitStack()
    pending = [action]

    def watching(door: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(door)
        def enter(*args: Any, **kwargs: Any) -> Any:
            if pending:  # a script may have imported the patched name and kept it
                patches.close()
                pending.pop()()
            return door(*args, **kwargs)

        return enter

    for owner, name in _DOORS:
        patches.enter_context(patched(owner, name, watching(getattr(owner, name))))
