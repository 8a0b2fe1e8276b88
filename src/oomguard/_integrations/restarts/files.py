"""The files that a `fit`'s data comes from, and digests of their contents. No TensorFlow."""

import functools
import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

_Stamp = tuple[int, int, int]
_NOT_DATA = re.compile(r"/(proc|sys|dev)/.*|.*(\.pyc?|\.so|/(site|dist)-packages/.*)")
_LONGEST_PATH, _CHUNK_BYTES = 1024, 2**20
_WATCHED: list[tuple["DataFiles", Collection[CodeType]]] = []


class DataFiles:
    """Files and folders of data. One that changes during the `fit` is taken for an output.

    Args:
        backups: The run's folder of backups.
    """

    def __init__(self, backups: Path) -> None:
        self._busy = {str(it) for path in (Path.cwd(), backups) for it in (path, *path.parents)}
        self._stamps: dict[str, _Stamp] = {}

    def add(self, paths: Iterable[str], *, with_folders: bool = True) -> None:
        """Adds those of `paths` that exist. A folder counts by the names in it."""
        for name in paths:
            if 0 < len(name) < _LONGEST_PATH and (stamp := _stamp(name)):
                path = os.path.abspath(name)
                counts = stat.S_ISREG(stamp[0]) or (with_folders and stat.S_ISDIR(stamp[0]))
                if counts and path not in self._busy and not _NOT_DATA.fullmatch(path):
                    self._stamps.setdefault(path, stamp)

    def add_all_below(self, folder: str) -> None:
        if os.path.isdir(folder) and os.path.abspath(folder) not in self._busy:
            for parent, _, names in os.walk(folder):
                self.add(os.path.join(parent, name) for name in names)

    @contextmanager
    def added_as_read_by(self, code: Collection[CodeType]) -> Iterator[None]:
        """Adds what Python reads or lists in the block, in any thread, on behalf of `code`."""
        if code:
            _install_hook()
            _WATCHED.append((self, code))
        try:
            yield
        finally:
            _WATCHED.clear()

    def digests(self) -> dict[str, str]:
        """Returns a digest of each, by its portable path. A file is read once in a process."""
        found = {}
        for path, stamp in list(self._stamps.items()):
            if _stamp(path) == stamp and (digest := _digest(path, stamp)):
                found[portable(path)] = digest
        return found

    def changed_since(self, digests: Mapping[str, str]) -> str | None:
        """Returns the path of one that exists, and has other contents than in `digests`."""
        moved = {portable(path): path for path in self._stamps}
        for name, digest in digests.items():
            if (stamp := _stamp(path := moved.get(name, name))) and _digest(path, stamp) != digest:
                return path
        return None


def portable(path: str) -> str:
    """Returns `path` without the random name that `tempfile` has given to a part of it."""
    folder = tempfile.gettempdir()
    if not path.startswith(folder):
        return path
    return folder + re.sub(r"^/tmp[a-z0-9_]{8}", "/tmp", path.removeprefix(folder))


def _stamp(path: str) -> _Stamp | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return stat.S_IFMT(status.st_mode), status.st_size, status.st_mtime_ns
    return None


@functools.cache
def _digest(path: str, stamp: _Stamp) -> str | None:
    digest = hashlib.sha256()
    with suppress(OSError):
        if stat.S_ISDIR(stamp[0]):
            digest.update(ascii(sorted(os.listdir(path))).encode())
        else:
            with open(path, "rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
        return digest.hexdigest()[:32]
    return None


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir"):
        return
    is_written = event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY
    if is_written or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    for files, code in _WATCHED:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code not in code and "importlib" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame and frame.f_code in code:
            files.add([os.fsdecode(arguments[0])])
