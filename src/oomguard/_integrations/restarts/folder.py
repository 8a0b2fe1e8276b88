"""The folder of one run's backups, as `docs/restarts.md` describes it. No TensorFlow."""

import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 2
_STATE, _SEED = "state.json", "seed"


@dataclass(frozen=True, kw_only=True)
class State:
    """What a backup holds beside the values of the variables.

    Attributes:
        format: The version of the layout. In format 1, `model` and `data` have other meanings.
        model: A digest of the training and validation steps.
        data: A digest of the training and validation data.
        settings: A digest of `fit`'s other arguments, the callbacks among them.
        start: A digest of the variables' initial values, and of the seeds of shuffles.
        files: A digest of each file that the data comes from, by its path.
        launch: The `oomguard run` that wrote the backup.
        epoch: The next epoch to run, counted from 0.
        has_weights: False for the backup at the start, which only notes the CSV files.
        finished: Whether no epoch is left to run.
        logs: The last epoch's.
        callbacks: The saved attributes of each callback, in the order of the list.
        caveats: The code and text of each of the report's caveats.
        unrestored: The names of the script's own callbacks that keep a state.
    """

    format: int = FORMAT
    model: str
    data: str | None
    settings: str | None = None
    start: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    launch: str | None = None
    epoch: int
    has_weights: bool = False
    finished: bool = False
    logs: dict[str, Any] = field(default_factory=dict)
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    caveats: list[tuple[str, str]] = field(default_factory=list)
    unrestored: list[str] = field(default_factory=list)


class BackupFolder:
    """Holds the latest backup of each `fit`, as `fit-N/epoch-N`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @classmethod
    def of(cls, parent: str, script: str, arguments: Sequence[str]) -> "BackupFolder":
        """Returns a folder in `parent` unique to the script's path, contents and arguments."""
        command = json.dumps([os.getcwd(), os.path.abspath(script), *arguments])
        digest = hashlib.sha256(command.encode() + Path(script).read_bytes()).hexdigest()
        return cls(Path(parent, f"{Path(script).stem[:50]}-{digest[:16]}").expanduser().absolute())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out for the block. Afterwards, removes the folder if it is empty."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = self._lock()
        try:
            self._states()  # A damaged backup is reported before the script starts.
            yield
        finally:
            for folder in (self.path, *made):
                with suppress(OSError):
                    folder.rmdir()
            if lock is not None:
                os.close(lock)

    def seed(self) -> int:
        """Returns the seed of this run's random generators, which is drawn once and recorded."""
        with suppress(OSError, ValueError):
            return int((self.path / _SEED).read_text())
        seed = secrets.randbits(128)
        _record(self.path / _SEED, str(seed))
        return seed

    def random_states_after(self, fit: int, present: str, *, was_skipped: bool) -> str:
        """Returns the random states with which `fit` returned when it was trained."""
        for backup in self._backups(fit)[-1:]:
            if (file := backup / "random.json").exists() and was_skipped:
                return file.read_text()
            _record(file, present)
        return present

    def latest(self, fit: int) -> tuple[Path, State] | None:
        backups = self._backups(fit)
        return (backups[-1], _read(backups[-1] / _STATE)) if backups else None

    @contextmanager
    def writing(self, fit: int, state: State) -> Iterator[Path]:
        """Yields a draft folder for a backup. Once complete, it replaces the last backup."""
        older, draft = self._backups(fit), self.path / f"fit-{fit}" / "draft"
        shutil.rmtree(draft, ignore_errors=True)  # left by a process that died here
        try:
            draft.mkdir(parents=True)
            yield draft
            fields = asdict(state)
            header = {"format": fields.pop("format"), "checksum": _checksum(fields)}
            (draft / _STATE).write_text(json.dumps(header | fields))
            for path in (*draft.iterdir(), draft):
                _flush(path)
            draft.rename(draft.with_name(f"epoch-{state.epoch}"))
            _flush(draft.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        for backup in older:
            self._remove(backup)

    def set_aside(self, first_fit: int) -> Path | None:
        """Moves the backups of that `fit` and all later ones to a new folder, and returns it.

        If they hold no training, they are removed instead.
        """
        if not self.has_weights(first_fit):
            for folder in self._fits(first_fit):
                self._remove(folder)
            return None
        number = max(map(_number, _numbered(self.path, "set-aside")), default=0) + 1
        (aside := self.path / f"set-aside-{number}").mkdir()
        for folder in reversed(self._fits(first_fit)):
            folder.rename(aside / folder.name)
        with suppress(OSError):
            shutil.copy(self.path / _SEED, aside)
        return aside

    def discard(self) -> None:
        """Removes the backups, except those that were set aside."""
        for folder in reversed(self._fits()):
            self._remove(folder)
        for file in self.path.glob(f"{_SEED}*"):
            file.unlink()

    def has_weights(self, first_fit: int = 1) -> bool:
        return any(state.has_weights for state in self._states(first_fit))

    def _states(self, first_fit: int = 1) -> list[State]:
        fits = self._fits(first_fit)
        return [_read(backup / _STATE) for fit in fits for backup in _numbered(fit, "epoch")]

    def _fits(self, first: int = 1) -> list[Path]:
        return [folder for folder in _numbered(self.path, "fit") if _number(folder) >= first]

    def _backups(self, fit: int) -> list[Path]:
        return _numbered(self.path / f"fit-{fit}", "epoch")

    def _remove(self, folder: Path) -> None:
        """Renames first, so that a death here leaves nothing that looks like a backup."""
        discarded = self.path / "discarded"
        shutil.rmtree(discarded, ignore_errors=True)
        shutil.rmtree(folder.rename(discarded), ignore_errors=True)

    def _lock(self) -> int | None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return None  # The first backup will warn of it.
            raise ValueError(
                f"cannot make the folder {str(self.path)!r}: {error.strerror}. "
                "Name another with --backup-dir."
            ) from None
        lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise ValueError(
                f"the same command is already running, with its backups in {str(self.path)!r}. "
                "Give each run its own --backup-dir."
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        return lock


def _read(file: Path) -> State:
    received = "a damaged file"
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        fields = json.loads(file.read_bytes())
        if (version := fields.pop("format")) not in (1, FORMAT):
            received = f"format {version!r}"
        elif fields.pop("checksum") == _checksum(fields):
            return State(format=version, **fields)
    raise ValueError(
        f"expected a backup of format 1 or {FORMAT} in {str(file)!r}, and found {received}. "
        f"To start afresh, remove {str(file.parents[2])!r}."
    )


def _record(file: Path, text: str) -> None:
    """Writes the whole file or none. If the disk is full, the next backup warns of it."""
    with suppress(OSError):
        (draft := file.with_suffix(".draft")).write_text(text)
        _flush(draft)
        draft.replace(file)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _numbered(parent: Path, word: str) -> list[Path]:
    """Returns the folders `word-N`, in order. A user's own copy, under another name, is not one."""
    named = (it for it in parent.glob(f"{word}-*") if re.fullmatch(rf"{word}-\d+", it.name))
    return sorted(named, key=_number)


def _number(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
