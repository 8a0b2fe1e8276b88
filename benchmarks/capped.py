"""How well planning avoids failed allocations, on every model of the zoo.

python -m benchmarks.capped [--xla] [MODEL ...]

Each model trains for a few steps at its larger batch size: with room to spare, where it must not
be split, and with a half and a quarter of the room that its activations need.
"""

import argparse
import logging
from functools import partial

from benchmarks.room import Room, finishes_in  # Configures TensorFlow, so it goes first.

# isort: split

import oomguard
from benchmarks.models import CASES
from benchmarks.timing import dataset, on, stock_fit

STEPS = 3


def fit_unguarded(name, xla):
    case = CASES[name]
    stock_fit(case.build(case.input_shape, xla), dataset(case, case.batch_sizes[1], STEPS))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--xla", action="store_true", help="compile the step with XLA")
    options = parser.parse_args()
    logging.getLogger("oomguard").setLevel(logging.CRITICAL)
    room = Room()
    print(room, "\n\nPieces, and failed allocations if any:\n")
    print("| Model | Needs 79% of the budget | Half the room | A quarter |\n|---|---|---|---|")

    clean, capped, needless = 0, 0, 0
    for name in options.names or CASES:
        case = CASES[name]
        build = partial(case.build, case.input_shape, options.xla)
        batches = dataset(case, case.batch_sizes[1], STEPS)
        # A longer run, since threads overlap at their worst only every few steps.
        peak, floor = (
            room.peak(build, partial(on, stock_fit, d))
            for d in (batches.repeat(3), dataset(case, 1, STEPS))
        )
        # No split shrinks the guard's copy of the gradients.
        floor += 2 * sum(weight.numpy().nbytes for weight in build().trainable_weights)
        cells = []
        for budget in (peak / 0.79, *(floor + (peak - floor) * share for share in (0.5, 0.25))):
            if cells and peak < 1.5 * floor:
                cells.append("weights dominate")
                continue
            with room.leaving(budget):
                try:
                    history = oomguard.fit(build(), batches, verbose=0, shuffle=False)
                    pieces, failed = history.history["pieces"][0], history.report.failed_allocations
                    del history
                except oomguard.OutOfMemoryError as error:
                    pieces, failed = "stopped", max(error.report.failed_allocations, 1)
            if not cells and pieces != 1:
                is_needless = finishes_in(budget, partial(fit_unguarded, name, options.xla))
                needless += is_needless
                pieces = pieces if is_needless else f"{pieces}; stock fails too"
            capped += bool(cells)
            clean += bool(cells) and not failed
            cells.append(f"{pieces} ({failed} failed)" if failed else str(pieces))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(
        f"\n{clean} of {capped} capped runs had no failed allocation; {needless} split needlessly."
    )


if __name__ == "__main__":
    main()
