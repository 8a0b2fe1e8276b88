"""`oomguard run`: guard a script without changing it."""

import argparse
import json
import os
import sys
from dataclasses import asdict, fields

from oomguard._integrations.restarts.notes import Orders
from oomguard._policy import Policy

HELP = "run a script with its devices configured and its training guarded"
_BACKUPS = ".oomguard-backups"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGUMENT ...]"
    parser.argument_default = argparse.SUPPRESS
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument_group("devices, as in oomguard.configure").add_argument
    add("--gpus", type=_gpus, help='how many ("2"), or which ("0,1", "1," or UUIDs)')
    add("--memory-limit", metavar="SIZE", help='limit per GPU, as in "6GiB" or "80%%"')
    add("--min-free", metavar="SIZE", help="use only GPUs with this much free memory")
    add("--wait", metavar="SECONDS", type=float, help="how long to wait for such GPUs")
    add("--allow-growth", action=switch, help="take memory as it is needed (on)")
    add("--soft-placement", action=switch, help="move operations that a device cannot run (on)")
    add = parser.add_argument_group("remedies, as in oomguard.Policy").add_argument
    add("--plan-ahead", action=switch, help="split a batch that will not fit before trying it (on)")
    add("--headroom", metavar="SHARE", type=float, help="share of memory to keep free (0.1)")
    add("--accumulate", action=switch, help="accumulate the gradients of micro-batches (on)")
    add("--min-batch-size", metavar="N", type=int, help="the smallest micro-batch to try (1)")
    add("--min-scale", metavar="SHARE", type=float, help="how far images may shrink (1)")
    add("--cpu-fallback", action=switch, help="train on the CPU as a last resort (off)")
    add("--recompute", action=switch, help="recompute activations in the backward pass (on)")
    add("--offload", action=switch, help="keep optimizer state in host memory if need be (on)")
    add("--approximate", action=switch, help="allow micro-batches that change the result (off)")
    add("--require-exact", action=switch, help="stop even for other random numbers (off)")
    add = parser.add_argument_group("surviving a death for lack of memory").add_argument
    add("--restarts", metavar="N", type=int, help="back up each epoch; resume up to N times (0)")
    add("--backup-dir", metavar="FOLDER", help=f"where the backups go ({_BACKUPS})")
    # One argument takes the script and the rest, or argparse would swallow a `--` after the script.
    parser.add_argument(
        "script",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a Python file, and its arguments",
    )


def _gpus(text: str) -> int | list[int | str]:
    if text.strip().isdecimal():
        return int(text)
    names = text.strip("[] ").replace(",", " ").split()
    return [int(name) if name.isdecimal() else name for name in names]


def run(arguments: argparse.Namespace) -> int:
    from oomguard._devices.choice import Request

    if os.name != "posix":
        raise OSError("this command needs Linux, WSL or macOS. Use `oomguard.fit` in the script.")
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not script:
        raise ValueError("name a script, as in `oomguard run train.py --epochs 3`.")
    if os.path.basename(script[0]).startswith("python") and not script[0].endswith(".py"):
        raise ValueError(f"leave out {script[0]!r}, as in `oomguard run train.py --epochs 3`.")
    with open(script[0], "rb"):
        pass  # a script that cannot be read is reported here, as bad input
    devices, policy = _checked(Request, arguments), _checked(Policy, arguments)
    restarts = _checked_restarts(arguments)

    from oomguard._cli.restarts import run_with_restarts
    from oomguard._cli.supervisor import Supervisor
    from oomguard._integrations.restarts.folder import BackupFolder

    def command(orders: Orders | None) -> list[str]:
        options = json.dumps([devices, policy, orders and asdict(orders)])
        return [sys.executable, "-m", "oomguard._cli.child", options, *script]

    if not restarts:
        return Supervisor().run(command(None)).pass_on()
    folder = BackupFolder.of(getattr(arguments, "backup_dir", _BACKUPS), script[0], script[1:])
    headroom = getattr(arguments, "headroom", Policy.headroom)
    return run_with_restarts(command, folder, restarts, headroom)


def _checked_restarts(arguments: argparse.Namespace) -> int:
    from oomguard._devices.ranks import is_distributed

    restarts = getattr(arguments, "restarts", 0)
    if restarts < 0:
        raise ValueError(f"`--restarts` should be 0 or more. Received: {restarts}")
    if "backup_dir" in arguments and not restarts:
        raise ValueError("`--backup-dir` is for `--restarts`. Add `--restarts 3`, for example.")
    if restarts and is_distributed(os.environ):
        raise ValueError(
            "`--restarts` is for a job of one process: other workers would wait for ever for one "
            "that had restarted. Leave it out, and have the launcher restart the whole job."
        )
    return restarts


def _checked(kind: type, arguments: argparse.Namespace) -> dict[str, object]:
    """Returns the flags that are fields of the dataclass `kind`, which validates them."""
    names = (field.name for field in fields(kind))
    given = {name: getattr(arguments, name) for name in names if name in arguments}
    kind(**given)
    return given
