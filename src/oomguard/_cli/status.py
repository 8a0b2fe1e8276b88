"""`oomguard status`: each GPU's memory, the processes using it, and host memory."""

import argparse
import json
from dataclasses import asdict

HELP = "show each GPU's memory, the processes using it, and host memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(arguments: argparse.Namespace) -> int:
    from oomguard._devices.status import status

    result = status()
    print(json.dumps(asdict(result), indent=2) if arguments.json else result)
    return 0
