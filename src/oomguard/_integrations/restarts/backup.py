"""The callback that backs up one `fit` after each epoch, and restores the latest backup."""

import errno
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from oomguard._compat.keras import backups
from oomguard._compat.keras.callbacks import CallbackForAnyKeras
from oomguard._devices.host import host_memory
from oomguard._execution.offload import slots
from oomguard._graph.objects import is_plain
from oomguard._integrations.keras.callback import OOMGuard
from oomguard._integrations.restarts import generators, variables
from oomguard._integrations.restarts.doubts import step_caveats
from oomguard._integrations.restarts.folder import FORMAT, BackupFolder, State
from oomguard._integrations.restarts.growth import fatal_growth, memory_held
from oomguard._integrations.restarts.identity import EarlierDigests, Job
from oomguard._integrations.restarts.notes import Notebook, Orders
from oomguard._messages import Caveat, caveat, restored_caveat
from oomguard._report import Reporter
from oomguard._sizes import format_size
from oomguard._types import Array, Callback

_Logs = dict[str, Any] | None
_ARRAYS, _GENERATORS = "arrays.npz", "generators"
_TEMPORARY_FAILURE = 75  # EX_TEMPFAIL
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Run:
    """What the `fit`s of one process share.

    Attributes:
        fits: How many have begun.
        has_resumed: Whether one has skipped epochs, and so their random draws.
        is_backed_up: Whether the latest epoch's backup was written.
        held: The process's host memory at the end of each epoch.
        memory: The digests of the objects that earlier `fit`s were given.
    """

    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.folder, self.notebook = BackupFolder(orders.folder), Notebook(orders.notebook)
        self.fits = 0
        self.is_fitting = self.has_resumed = self.has_warned = self.is_backed_up = False
        self.held: list[int] = []
        self.memory = EarlierDigests()


class Backup(CallbackForAnyKeras):
    """Runs after the other callbacks, to restore once they have reset, and to save their state.

    Args:
        others: The script's callbacks, and Keras' `History`.
        state: The backup to resume, or else the state at the start.
        saved: The folder of that backup.
        announce: Reports what has been decided for this `fit`, once the guard has its report.
        doubts: The caveats that apply if it trains after anything has been resumed.
    """

    def __init__(
        self,
        run: Run,
        guard: OOMGuard,
        job: Job,
        others: Sequence[Callback],
        state: State,
        saved: Path | None,
        announce: Callable[[Reporter], None],
        doubts: Iterable[Caveat],
    ) -> None:
        super().__init__()
        self._run, self._guard, self._job, self._others = run, guard, job, others
        self._with_state = list(filter(backups.has_state, others))
        self._state, self._saved, self._announce, self._doubts = state, saved, announce, doubts
        self._number = run.fits
        self._attributes_at_start = [backups.own_attributes(callback) for callback in others]

    def on_train_begin(self, logs: _Logs = None) -> None:
        reporter = Reporter(self._guard.report)
        if self._saved and self._state.has_weights:
            self._restore(self._saved)
        elif not self._saved:
            self._restart_if_memory_would_not_last()  # for a script that calls `fit` in a loop
            self._save(self._state)
        self._announce(reporter)
        reporter.caveats(*(restored_caveat(*pair) for pair in self._state.caveats))
        reporter.caveats(*(caveat("resumed-state", name=name) for name in self._state.unrestored))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        run, report = self._run, self._guard.report
        if run.has_resumed:
            of_step = step_caveats(self.model, self._guard._graph, self._job.variables().values())
            Reporter(report).caveats(*self._doubts, *of_step)
        finished = bool(self.model.stop_training) or epoch + 1 >= self.params["epochs"]
        state = replace(
            self._state,
            **self._job.digests,
            format=FORMAT,
            launch=run.orders.launch,
            epoch=epoch + 1,
            has_weights=True,
            finished=finished,
            logs=backups.encoded(logs or {}),
            caveats=[(known.code, str(known)) for known in report.caveats],
            unrestored=self._stateful_callbacks(),
        )
        run.is_backed_up = self._save(state)
        run.notebook.note(has_trained=True)
        run.held = [*run.held[-1:], memory_held()]
        if not finished:
            self._restart_if_memory_would_not_last()

    def _restart_if_memory_would_not_last(self) -> None:
        if not (self._run.is_backed_up and self._run.orders.may_restart):
            return
        host = host_memory()
        if growth := fatal_growth(self._run.held, host):
            sizes = {"growth": format_size(growth), "free": format_size(host.available)}
            Reporter(self._guard.report).event("restart-ahead", **sizes)
            self._exit_for_a_restart()

    def _save(self, state: State) -> bool:
        """Returns whether it worked. Training matters more than a backup, so nothing is raised."""
        try:
            arrays: dict[str, Array] = {}
            saved = [backups.state_of(it, arrays, f"{n}.") for n, it in enumerate(self._with_state)]
            files = self._job.files.digests() if state.has_weights else {}
            state = replace(state, callbacks=saved, files=files)
            with self._run.folder.writing(self._number, state) as draft:
                if state.has_weights:
                    variables.save(self._job.variables(), draft)
                    backups.save_weights(self.model, draft)
                    arrays[_GENERATORS] = np.array(generators.states())
                    np.savez(draft / _ARRAYS, **arrays)  # type: ignore[arg-type]
        except Exception as error:
            if not self._run.has_warned:
                self._run.has_warned = True
                details = {"folder": self._run.folder.path, "reason": _in_brief(error)}
                Reporter(self._guard.report).event("backup-failed", **details)
            return False
        return True

    def _restore(self, saved: Path) -> None:
        try:
            with np.load(saved / _ARRAYS) as arrays:
                found = self._job.variables()
                with slots.places_kept(it for it in found.values() if isinstance(it, tf.Variable)):
                    if self._state.format == 1:
                        backups.load_format_1(self.model, saved, arrays)
                    else:
                        variables.load(found, saved)
                backups.ignore_other_backups(self.model)
                generators.restore(arrays[_GENERATORS].item())
                for callback, state in with_states(self._others, self._state):
                    backups.restore(callback, state, arrays)
        except (tf.errors.ResourceExhaustedError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"The backup in {str(saved)!r} is damaged, or is not of this model "
                f"({_in_brief(error)}). "
                f"To start afresh, remove {str(self._run.folder.path)!r}."
            ) from error

    def _stateful_callbacks(self) -> list[str]:
        """Names the script's callbacks whose attributes have changed, or are mutable objects."""
        names = set(self._state.unrestored)
        for callback, before in zip(self._others, self._attributes_at_start, strict=True):
            now = backups.own_attributes(callback)
            if not all(map(is_plain, (*before.values(), *now.values()))) or now != before:
                names.add(type(callback).__name__)
        return sorted(names)

    def _exit_for_a_restart(self) -> NoReturn:
        """Exits without unwinding: the script's handlers could treat the training as finished."""
        self._run.notebook.note(ending="growth")
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(_TEMPORARY_FAILURE)


def with_states(
    callbacks: Sequence[Callback], state: State
) -> Iterator[tuple[Callback, dict[str, Any]]]:
    """Pairs each callback that has a state with the one in a backup."""
    return zip(filter(backups.has_state, callbacks), filter(None, state.callbacks), strict=False)


def _in_brief(error: Exception) -> str:
    """Returns one line for `error`. HDF5 and TensorFlow bury "disk full" in long messages."""
    reasons = (os.strerror(code) for code in _FULL_DISK)
    first_line = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return next((reason for reason in reasons if reason in str(error)), first_line)
