"""Keeping Python's garbage collector from slowing the first step."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing and planning make millions of objects that all stay alive.

    Left on, the collector walks them again and again, which takes up to a third of the time.
    """
    if not gc.isenabled():  # Whoever turned it off, perhaps another thread, turns it on again.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
