"""How well planning avoids failed allocations, on every model of the zoo.

python -m benchmarks.capped [--xla] [--roomy] [MODEL ...]

Each model trains for a few steps at its larger batch size: with memory to spare, where it must not
be split, and with a half and a quarter of the memory that its activations need.
"""

import argparse
import logging
from functools import partial

from benchmarks.device import Device, finishes_in  # Configures TensorFlow, so it goes first.

# isort: split

import oomguard
from benchmarks.models import CASES
from benchmarks.timing import dataset, on, plain_fit

STEPS = 3


def fit_unguarded(name, xla):
    case = CASES[name]
    plain_fit(case.build(case.input_shape, xla), dataset(case, case.batch_sizes[1], STEPS))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--xla", action="store_true", help="compile the step with XLA")
    parser.add_argument("--roomy", action="store_true", help="only with memory to spare")
    options = parser.parse_args()
    logging.getLogger("oomguard").setLevel(logging.CRITICAL)
    device = Device()
    print(device, "\n\nMicro-batches, and failed allocations if any:\n")
    print("| Model | Needs 79% of the budget | Half the memory | A quarter |\n|---|---|---|---|")

    clean, capped, needless, shares = 0, 0, 0, () if options.roomy else (0.5, 0.25)
    for name in options.names or CASES:
        case = CASES[name]
        build = partial(case.build, case.input_shape, options.xla)
        batches = dataset(case, case.batch_sizes[1], STEPS)
        # A longer run, since threads overlap at their worst only every few steps.
        peak, floor = (
            device.peak(build, partial(on, plain_fit, d))
            for d in (batches.repeat(3), dataset(case, 1, STEPS))
        )
        # No split shrinks the guard's copy of the gradients.
        floor += 2 * sum(weight.numpy().nbytes for weight in build().trainable_weights)
        cells = []
        for budget in (peak / 0.79, *(floor + (peak - floor) * share for share in shares)):
            if cells and peak < 1.5 * floor:
                cells.append("weights dominate")
                continue
            with device.leaving(budget):
                try:
                    history = oomguard.fit(build(), batches, verbose=0, shuffle=False)
                    micro_batches, failed = (
                        history.history["pieces"][0],
                        history.report.failed_allocations,
                    )
                    if history.report.plan.recompute:
                        micro_batches = f"{micro_batches}, recomputed"
                    del history
                except oomguard.OutOfMemoryError as error:
                    micro_batches, failed = "stopped", max(error.report.failed_allocations, 1)
            if not cells and micro_batches != 1:
                is_needless = finishes_in(budget, partial(fit_unguarded, name, options.xla))
                needless += is_needless
                micro_batches = (
                    micro_batches if is_needless else f"{micro_batches}; plain fails too"
                )
            capped += bool(cells)
            clean += bool(cells) and not failed
            cells.append(f"{micro_batches} ({failed} failed)" if failed else str(micro_batches))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{clean} of {capped} capped runs had no failed allocation.")
    print(f"{needless} models were split or recomputed needlessly.")


if __name__ == "__main__":
    main()
