"""`oomguard status`: the GPUs, who holds their memory, and host memory."""

import argparse
import json
from dataclasses import asdict


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show each GPU's memory, who holds it, and host memory"
    parser = subparsers.add_parser("status", help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from oomguard._devices.status import status

    result = status()
    print(json.dumps(asdict(result), indent=2) if arguments.json else result)
    return 0
