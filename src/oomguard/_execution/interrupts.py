"""Holding back Ctrl-C while a change that cannot be undone is half made."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Those whose handlers raise: a user's Ctrl-C, a scheduler's notice, and time limits.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Runs Python's signal handlers after the block, as one call of TensorFlow would."""
    is_main = threading.current_thread() is threading.main_thread()  # No other runs handlers.
    with ExitStack() as received, ExitStack() as handlers:

        def hold(number: int, _frame: object) -> None:
            received.callback(signal.raise_signal, number)

        for number in _SIGNALS if is_main else ():
            if callable(handler := signal.getsignal(number)):
                handlers.callback(signal.signal, number, handler)
                signal.signal(number, hold)
        yield
