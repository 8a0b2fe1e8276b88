"""`oomguard explain`: why the run that wrote a log failed."""

import argparse
import codecs
import itertools
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import BinaryIO

from oomguard._diagnosis.log import CHUNK, Log
from oomguard._sizes import MIB, format_size

HELP = "say whether a log shows an out-of-memory error, why it happened, and what to do"
LARGEST_LOG = 512 * MIB
_SAMPLE = 2**16
_TERMINAL_CONTROLS = "\b\x1b"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log",
        metavar="LOG",
        help=f"a file of up to {format_size(LARGEST_LOG)}, or - for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(arguments: argparse.Namespace) -> int:
    from oomguard._diagnosis.explain import diagnose

    if arguments.log == "-":
        log = _read(sys.stdin.buffer, "standard input")
    else:
        with open(arguments.log, "rb") as file:
            log = _read(file, repr(arguments.log))
    diagnosis = diagnose(log)
    print(json.dumps(asdict(diagnosis), indent=2) if arguments.json else diagnosis)
    return 0


def _read(file: BinaryIO, name: str) -> Log:
    chunks = _chunks(file, name)
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)
    if _is_binary(first[:_SAMPLE].decode(encoding, "replace")):
        raise ValueError(f"{name} is not text. If it is a compressed log, unpack it first.")
    log = Log(codecs.iterdecode(itertools.chain([first], chunks), encoding, "replace"))
    if not log.ending.strip():
        raise ValueError(f"{name} is empty. TensorFlow logs to standard error: add `2>&1`.")
    return log


def _chunks(file: BinaryIO, name: str) -> Iterator[bytes]:
    stated, read = os.fstat(file.fileno()).st_size, 0
    while chunk := file.read(CHUNK):
        read += len(chunk)
        if max(stated, read) > LARGEST_LOG:
            raise ValueError(
                f"{name} is larger than the limit of {format_size(LARGEST_LOG)}. "
                "Pass its end: `tail -c 100M LOG | oomguard explain -`."
            )
        yield chunk


def _is_binary(sample: str) -> bool:
    usual = sum(c.isprintable() or c.isspace() or c in _TERMINAL_CONTROLS for c in sample)
    return usual < 0.95 * len(sample)
