"""`oomguard run`: guard a script without changing it."""

import argparse
import json
import os
import sys
from dataclasses import fields
from typing import Any

from oomguard._policy import Policy


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run a script with its devices configured and its training guarded"
    parser = subparsers.add_parser(
        "run",
        help=summary,
        description=summary,
        usage="%(prog)s [options] SCRIPT [ARGUMENT ...]",
        argument_default=argparse.SUPPRESS,
    )
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument_group("devices, as in oomguard.configure").add_argument
    add("--gpus", type=_gpus, help='how many ("2"), or which ("0,1", "1," or UUIDs)')
    add("--memory-limit", metavar="SIZE", help='the most to use on each, as in "6GiB" or "80%%"')
    add("--min-free", metavar="SIZE", help="take only cards with this much free")
    add("--wait", metavar="SECONDS", type=float, help="how long to wait for such cards")
    add("--allow-growth", action=switch, help="take memory as it is needed (on)")
    add("--soft-placement", action=switch, help="move operations that a device cannot run (on)")
    add = parser.add_argument_group("remedies, as in oomguard.Policy").add_argument
    add("--plan-ahead", action=switch, help="split a batch that will not fit before trying it (on)")
    add("--headroom", metavar="SHARE", type=float, help="what a plan leaves unused (0.1)")
    add("--accumulate", action=switch, help="add a batch's pieces into one update (on)")
    add("--min-batch-size", metavar="N", type=int, help="the smallest piece to try (1)")
    add("--min-scale", metavar="SHARE", type=float, help="how far images may shrink (1)")
    add("--cpu-fallback", action=switch, help="train on the CPU as a last resort (off)")
    # One catch-all, because argparse would take a `--` that follows the script for its own.
    parser.add_argument(
        "script",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a Python file, and its arguments",
    )
    parser.set_defaults(run=_run)


def _gpus(text: str) -> int | list[int | str]:
    if text.strip().isdecimal():
        return int(text)
    names = text.strip("[] ").replace(",", " ").split()
    return [int(name) if name.isdecimal() else name for name in names]


def _run(arguments: argparse.Namespace) -> int:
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
    options = json.dumps([_checked(Request, arguments), _checked(Policy, arguments)])

    from oomguard._cli.supervisor import supervise

    return supervise([sys.executable, "-m", "oomguard._cli.child", options, *script])


def _checked(kind: type, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags that are fields of `kind`, once it has accepted them."""
    names = (field.name for field in fields(kind))
    given = {name: getattr(arguments, name) for name in names if name in arguments}
    kind(**given)
    return given
