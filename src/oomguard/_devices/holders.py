"""Finding the variable of the user's that keeps old models alive."""

import gc
import inspect
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType

_LIBRARIES = ("oomguard", "keras", "tf_keras", "tensorflow")
_MOST_STEPS, _MOST_OBJECTS = 6, 100_000


def holder_of(models: Collection[object], error: BaseException | None = None) -> str | None:
    """Names the variable that leads to the most of `models`, if to several, by the shortest way.

    It looks at the frames that are running, and at those that `error` has left.
    """
    wanted = set(map(id, models))
    found = ((name, _paths(value, wanted)) for name, value in _variables(error))
    several = [(-len(paths), len(paths[0]), name, paths) for name, paths in found if len(paths) > 1]
    if not several:
        return None
    *_, name, paths = min(several)
    return f"`{name}` keeps {len(paths)} of them alive ({' > '.join(paths[0])})"


def _variables(error: BaseException | None) -> Iterator[tuple[str, object]]:
    left = traceback.walk_tb(error.__traceback__ if error else None)
    for frame, _ in [*left, *traceback.walk_stack(sys._getframe())]:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            yield from (frame.f_globals | _locals(frame)).items()


def _locals(frame: FrameType) -> dict[str, object]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 a function's frame keeps its snapshot, which would outlast a `del`.
    if isinstance(snapshot, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()
    return copy


def _paths(root: object, wanted: Collection[int]) -> list[tuple[str, ...]]:
    """Returns the types along the shortest way from `root` to each object that is `wanted`."""
    pending: list[tuple[object, tuple[str, ...]]] = [(root, ())]
    seen, found = {id(root)}, []
    for item, before in pending:
        path = (*before, type(item).__name__)
        is_shared = issubclass(type(item), type | ModuleType | FunctionType | FrameType)
        if id(item) in wanted:
            found.append(path)
        elif len(path) < _MOST_STEPS and len(seen) < _MOST_OBJECTS and not is_shared:
            parts = {id(it): it for it in _referents(item) if id(it) not in seen}
            seen.update(parts)
            pending += ((part, path) for part in parts.values() if gc.is_tracked(part))
    return found


def _referents(item: object) -> list[object]:
    """Returns what `item` refers to, with its attributes in place of their dictionary."""
    referents = gc.get_referents(item)
    with suppress(AttributeError, TypeError):
        own = object.__getattribute__(item, "__dict__")
        return [*(it for it in referents if it is not own), *dict.values(own)]
    return referents
