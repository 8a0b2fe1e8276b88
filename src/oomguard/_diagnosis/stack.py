"""What was running when an exception was raised, from its live frames."""

import itertools
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

# The options of Keras' callbacks that take memory.
_COSTLY_OPTIONS = ("histogram_freq", "write_images", "embeddings_freq", "restore_best_weights")
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow_estimator", "oomguard")


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The frames between the one that caught an exception and the one that raised it.

    Attributes:
        text: The frames as a traceback would print them, with those that Keras hides.
        callback: The callback that was running, as in `TensorBoard(histogram_freq=1)`.
        own_line: The line of the script that ran the operation itself, outside any Keras call.
    """

    text: str = ""
    callback: str | None = None
    own_line: str | None = None


def read_stack(error: BaseException) -> Stack:
    frames = list(_frames(error))
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames]
    own = [pair for pair, name in zip(frames, packages, strict=True) if name != "tensorflow"]
    in_a_framework = any(name in _FRAMEWORKS for name in packages)
    lines = (f'File "{f.f_code.co_filename}", line {n}, in {f.f_code.co_name};' for f, n in frames)
    own_line = None
    if own and not in_a_framework:
        own_line = f"{Path(own[0][0].f_code.co_filename).name}, line {own[0][1]}"
    callbacks = (_callback_in(frame) for frame, _ in frames)
    return Stack(
        text="".join(lines), callback=next(filter(None, callbacks), None), own_line=own_line
    )


def _frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Yields them innermost first. Keras drops its own from a traceback, but not from the stack."""
    shown = dict(traceback.walk_tb(error.__traceback__))
    if not shown:
        return
    outermost, *_ = shown
    callers = [frame for frame, _ in traceback.walk_stack(list(shown)[-1])]
    inside = itertools.takewhile(lambda frame: frame is not outermost, callers)
    for frame in dict.fromkeys([*inside, *reversed(shown)]):
        yield frame, shown.get(frame, frame.f_lineno)


def _callback_in(frame: FrameType) -> str | None:
    """Keras' list of callbacks calls each from a method of the same name, in a loop over them."""
    if not frame.f_code.co_name.startswith(("on_", "_call_batch", "_on_")):
        return None
    callback = frame.f_locals.get("callback")
    if not hasattr(type(callback), "set_params"):
        return None
    options = ((name, getattr(callback, name, None)) for name in _COSTLY_OPTIONS)
    enabled = ", ".join(f"{name}={value}" for name, value in options if value)
    return type(callback).__name__ + (f"({enabled})" if enabled else "")
