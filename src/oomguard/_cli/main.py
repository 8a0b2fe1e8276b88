"""The `oomguard` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from oomguard._cli import doctor, estimate, explain, run, status
from oomguard._diagnosis.result import printable

_BAD_INPUT = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="oomguard", description="The training run you asked for, on the memory you have."
    )
    parser.add_argument("--version", action="version", version=metadata.version("oomguard"))
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    commands = {
        "status": status,
        "estimate": estimate,
        "explain": explain,
        "run": run,
        "doctor": doctor,
    }
    for name, command in commands.items():
        command.add_arguments(
            subparsers.add_parser(name, help=command.HELP, description=command.HELP)
        )
    arguments = parser.parse_args(argv)
    try:
        exit_status = commands[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output at exit, which would raise this error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (OSError, ValueError, TypeError) as error:
        print(f"oomguard {arguments.command}: error: {_one_line(error)}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return exit_status


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {str(error.filename)!r}: {error.strerror}."
    return printable(" ".join(str(error).split()))
