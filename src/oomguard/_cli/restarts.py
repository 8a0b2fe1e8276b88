"""The parent's half of `oomguard run --restarts`: which deaths to restart after, and how."""

import os
import signal
import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from oomguard._cli.supervisor import Exit, Supervisor, adopt_orphans, end_orphans, say
from oomguard._diagnosis.facts import LAUNCH
from oomguard._integrations.restarts.folder import BackupFolder
from oomguard._integrations.restarts.notes import Ending, Notebook, Notes, Orders

# Each OOM on the device multiplies the next start's memory budget by this.
_TIGHTER = 0.8


@dataclass(frozen=True)
class Death:
    """Which memory the script ran out of, and how far it had got."""

    ending: Ending
    notes: Notes


def run_with_restarts(
    command: Callable[[Orders], list[str]], folder: BackupFolder, most: int, headroom: float
) -> int:
    """Runs the script until it ends for a reason that a restart cannot cure, and ends as it did."""
    deaths: list[Death] = []
    with folder.claimed(), tempfile.TemporaryFile() as file:
        supervisor = Supervisor()
        adopt_orphans()
        LAUNCH.has_restarts = True
        os.set_inheritable(file.fileno(), True)
        notebook = Notebook(file.fileno())
        orders = Orders(
            parent=os.getpid(),
            folder=str(folder.path),
            notebook=file.fileno(),
            launch=uuid.uuid4().hex,
            seed=folder.seed(),
        )
        # The order of a set of strings, such as a vocabulary, is random too.
        os.environ.setdefault("PYTHONHASHSEED", str(orders.seed % 2**32))
        while True:
            notebook.write(Notes())
            ended = supervisor.run(command(tightened(orders, deaths, most, headroom)))
            death = death_of(ended, notebook.read())
            if death is None or supervisor.was_told_to_stop:
                break
            if reason := why_not_restart(death, deaths, most):
                say(f"Not restarting: {reason}.")
                break
            deaths.append(death)
            end_orphans()
            plan = ", with a tighter plan" if death.ending == "device" else ""
            what = "stopped itself" if death.ending == "growth" else "died"
            say(f"The script {what} {death.notes.place}. Restart {len(deaths)} of {most}{plan}.")
        if ended.status == 0 or not folder.has_weights():
            if folder.has_weights(first_fit=(unused := notebook.read().fit + 1)):
                say(f"The script has succeeded without fit {unused}, whose backup is removed too.")
            folder.discard()
        else:
            say(f"The same command will resume from the backups in {str(folder.path)!r}.")
    return ended.pass_on()


def death_of(ended: Exit, notes: Notes) -> Death | None:
    """Returns None unless the script ended for lack of memory."""
    if ended.status == -signal.SIGKILL:  # A container often hides the kernel's reason.
        return Death("host", notes)
    if ended.status != 0 and notes.ending:
        return Death(notes.ending, notes)
    if ended.crash and ended.crash.is_oom:
        return Death("host" if ended.crash.cause == "host-memory" else "device", notes)
    return None


def why_not_restart(death: Death, earlier: Sequence[Death], most: int) -> str | None:
    place = death.notes.place
    if death.notes.obstacle:
        return death.notes.obstacle
    if any(place == other.notes.place and other.ending != "growth" for other in earlier):
        return None if death.ending == "growth" else f"it has now died twice {place}"
    return f"--restarts {most} is used up" if len(earlier) >= most else None


def tightened(orders: Orders, deaths: Sequence[Death], most: int, headroom: float) -> Orders:
    """Returns `orders` for the next start, with more headroom for each OOM on the device."""
    on_device = [death.notes for death in deaths if death.ending == "device"]
    return replace(
        orders,
        may_restart=len(deaths) < most,
        headroom=1 - (1 - headroom) * _TIGHTER ** len(on_device) if on_device else 0.0,
        fatal_sizes=tuple((it.fit, it.micro_batch_size) for it in on_device if it.micro_batch_size),
    )
