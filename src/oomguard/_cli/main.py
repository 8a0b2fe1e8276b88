"""The `oomguard` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from oomguard._cli import estimate, explain, run, status

_BAD_INPUT = 2
_INTERRUPTED = 130
_READER_GONE = 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="oomguard", description="The training run you asked for, on the memory you have."
    )
    parser.add_argument("--version", action="version", version=metadata.version("oomguard"))
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (status, estimate, explain, run):
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        exit_status = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or Python complains at exit
        return _READER_GONE
    except (OSError, ValueError, TypeError) as error:
        print(f"oomguard {arguments.command}: error: {_one_line(error)}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return exit_status


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {str(error.filename)!r}: {error.strerror}."
    words = " ".join(str(error).split())
    return "".join(char if char.isprintable() else "?" for char in words)
