"""Whether memory growth makes a capped job fail, or split, where one region would not.

python -m benchmarks.memory_growth [MODEL ...]

Each run has a process of its own, on a GPU or else on the simulated one, without XLA.
"""

import argparse
import tempfile
from pathlib import Path

import oomguard
from tests.support.machine import Machine
from tests.support.simulated_gpu import SimulatedMachine

MODELS = ("mlp", "wide_mlp", "transformer", "language_model", "embedding_table", "custom_step")
SHARES = (1 / 0.79, 0.7)


def train(name, limit, allow_growth):
    """Returns the peak, and the micro-batches with any failed allocations."""
    oomguard.configure(memory_limit=limit, allow_growth=allow_growth)
    from benchmarks.models import CASES
    from benchmarks.timing import build, dataset, guarded_fit

    case = CASES[name]
    try:
        history = guarded_fit(build(case, False), dataset(case, case.batch_sizes[1], 3))
    except oomguard.OutOfMemoryError:
        return None, "stopped"
    report = history.report
    failures = f" ({report.failed_allocations} failed)" if report.failed_allocations else ""
    offload = ", offload" if report.plan.offload else ""
    return report.peak, f"{history.history['pieces'][0]}{offload}{failures}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", default=MODELS)
    names = parser.parse_args().names
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine() if oomguard.status().gpus else SimulatedMachine(Path(folder), 12288)
        print("Micro-batches in one region, and under growth:\n")
        print("| Model | Needs 79% of the limit | In 70% of its peak |\n|---|---|---|")
        for name in names:
            peak, _ = machine.run(train, name, "4GiB", False)
            cells = []
            for share in SHARES:
                runs = (machine.run(train, name, int(peak * share), it) for it in (False, True))
                cells.append(" / ".join(outcome for _, outcome in runs))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
