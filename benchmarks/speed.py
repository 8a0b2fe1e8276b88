"""What guarding costs, as ratios from one interleaved run.

python -m benchmarks.speed [fits] [too-large] [refit] [growth] [OPTIONS]

Each ratio is the median of its rounds, with their quartiles. The control, stock against stock,
shows how much of a ratio is noise. On a GPU, the card is used; elsewhere, a capped CPU allocator.
"""

import argparse
import gc
import itertools
import logging
import math
import statistics
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from benchmarks.room import MIB, Room, finishes_in  # Configures TensorFlow, so it goes first.

# isort: split
import numpy as np
import psutil
import tensorflow as tf

import oomguard
from benchmarks.models import CLASSES, MODELS, Case, keras
from oomguard._sizes import format_size

# A model of each kind, as a case and a batch size for long steps and for short ones.
KINDS = {
    "convnet": ((MODELS["convnet"], 8), (replace(MODELS["convnet"], input_shape=(22, 22, 1)), 1)),
    "transformer": (
        (MODELS["transformer"], 8),
        (replace(MODELS["transformer"], input_shape=(2,), vocabulary=9), 1),
    ),
    "recurrent": ((MODELS["lstm"], 32), (replace(MODELS["lstm"], input_shape=(2, 4)), 1)),
}
# Keras' own work takes most of this one's step, so a cost for each step shows most here.
SHORTEST = Case(
    lambda shape: keras.Sequential([keras.Input(shape), keras.layers.Dense(CLASSES)]), (8,), (1, 1)
)


def build(case, xla):
    keras.utils.set_random_seed(0)
    return case.build(case.input_shape, xla)


def dataset(case, batch_size, steps):
    return tf.data.Dataset.from_tensors(case.data(batch_size)).repeat(steps)


def stock_fit(model, *data, **options):
    return model.fit(*data, verbose=0, shuffle=False, **options)


def guarded_fit(model, *data, **options):
    return oomguard.fit(model, *data, verbose=0, shuffle=False, **options)


def on(fit, data, model):
    return fit(model, data)


def seconds(call, *arguments, **options):
    gc.collect()
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def step_seconds(fit, model, data):
    """Times the steps of a short run, leaving out its start."""
    starts = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: starts.append(time.perf_counter())
    )
    fit(model, data, callbacks=[clock])
    return np.diff(starts[2:]).mean()


def interleaved(rounds, stock, control, guarded):
    """Returns the stock arm's median seconds, and the others' ratios to it as text."""
    arms, times = [stock, control, guarded], [[], [], []]
    for turn in range(rounds):
        for index in np.roll(range(3), turn):
            times[index].append(arms[index]())
    ratios = [np.percentile(np.divide(other, times[0]), (50, 25, 75)) for other in times[:0:-1]]
    texts = ["{:.2f} ({:.2f} to {:.2f})".format(*quartiles) for quartiles in ratios]
    return statistics.median(times[0]), *texts


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def room_for(room, case, xla, piece, steps):
    """Bytes in which a batch of `piece` fits and one of twice that does not: halfway between."""
    return statistics.mean(
        room.peak(partial(build, case, xla), partial(on, stock_fit, dataset(case, size, steps)))
        for size in (piece, 2 * piece)
    )


def fits(room, options):
    columns = "Model", "XLA", "Stock step", "Time", "Control", "Stock peak", "Peak"
    table("Everything fits", *columns)
    kinds = KINDS | {"one layer": [(SHORTEST, 1)]}
    for (name, sizes), xla in itertools.product(kinds.items(), (False, True)):
        for case, batch_size in sizes:
            arms = [(fit, build(case, xla)) for fit in (stock_fit, stock_fit, guarded_fit)]
            warm_up = dataset(case, batch_size, 12)
            peaks = [
                room.peak(partial(build, case, xla), partial(on, fit, warm_up))
                for fit in (stock_fit, guarded_fit)
            ]
            for fit, model in arms:
                fit(model, warm_up)
            # Many short turns, since a shared machine changes speed from one second to the next.
            data = dataset(case, batch_size, int(0.06 / step_seconds(*arms[0], warm_up)) + 5)
            timed = [partial(step_seconds, fit, model, data) for fit, model in arms]
            median, *ratios = interleaved(10 * options.rounds, *timed)
            gradients = sum(weight.numpy().nbytes for weight in arms[0][1].trainable_weights)
            memory = format_size(peaks[0]), f"{peaks[1] / (peaks[0] + gradients):.2f}"
            row(name, "on" if xla else "off", f"{1000 * median:.1f} ms", *ratios, *memory)


def accumulating(case, steps):
    return replace(case, optimizer=partial(case.optimizer, gradient_accumulation_steps=steps))


def fit_by_hand(kind, xla, batch_size, pieces):
    case, _ = KINDS[kind][0]
    stock_fit(build(accumulating(case, pieces), xla), dataset(case, batch_size // pieces, pieces))


def too_large(room, options):
    if not hasattr(keras, "ops"):
        return
    columns = "Model", "XLA", "Too large by", "By hand", "Time", "Control", "Pieces", "Failures"
    table("The batch is too large, against `gradient_accumulation_steps`", *columns)
    setups = list(itertools.product(KINDS, (False, True)))
    grid = (
        itertools.product(setups, (2, 4, 16))
        if options.grid
        else zip(setups, [2, 4, 16, 2, 4, 16], strict=True)
    )
    for (name, xla), factor in itertools.islice(grid, options.skip, None):
        case, piece = KINDS[name][0]
        batch_size = 4 * piece * factor
        budget = room_for(room, accumulating(case, factor), xla, batch_size // factor, factor)
        steps = factor
        while not finishes_in(budget, partial(fit_by_hand, name, xla, batch_size, steps)):
            steps *= 2
        by_hand, piece = accumulating(case, steps), batch_size // steps
        model, trial = build(by_hand, xla), dataset(case, piece, 2 * steps)
        stock_fit(model, trial)
        updates = max(round(options.seconds / seconds(stock_fit, model, trial) * 2), 2)
        del model
        reports = []

        def run(case, fit, data, xla=xla, budget=budget, reports=reports):
            # The stock arms get all there is: a failure under XLA would abort the benchmark.
            with room.leaving(budget) if fit is guarded_fit else nullcontext():
                start = time.perf_counter()
                history = fit(build(case, xla), data)
                elapsed = time.perf_counter() - start
            if fit is guarded_fit:
                reports.append(history.report)
            return elapsed

        stock = partial(run, by_hand, stock_fit, dataset(case, piece, updates * steps))
        guarded = partial(run, case, guarded_fit, dataset(case, batch_size, updates))
        median, *ratios = interleaved(options.rounds, stock, stock, guarded)
        failed = sum(report.failed_allocations for report in reports)
        pieces = f"{math.ceil(batch_size / reports[-1].piece_size)} against {steps}"
        row(name, "on" if xla else "off", f"{factor}×", f"{median:.0f} s", *ratios, pieces, failed)


def refit(room, options):
    columns = "Too large by", "Method", "Seconds lost", "Failed allocations", "Distance"
    table("The batch is too large, against catching, halving and calling `fit` again", *columns)
    case, piece = replace(MODELS["convnet"], optimizer=keras.optimizers.SGD), 64
    budget = room_for(room, case, False, piece, 2)

    def weights(model):
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    def batched(x, y, size):
        """Views, since without a GPU the pipeline's copies would take the room that is left."""
        starts = tf.data.Dataset.range(0, x.shape[0], size)
        return starts.map(lambda start: (x[start : start + size], y[start : start + size]))

    def halve_and_refit(model, x, y, batch_size):
        failures = 0
        while True:
            try:
                stock_fit(model, batched(x, y, batch_size >> failures))
                return failures
            except tf.errors.ResourceExhaustedError:
                failures += 1

    def guard(model, x, y, batch_size):
        return guarded_fit(model, batched(x, y, batch_size)).report.failed_allocations

    for factor in (2, 4, 16):
        batch_size = piece * factor
        # Each iterator would copy a constant, and TensorFlow crashes if that finds no room.
        data = [tf.Variable(part) for part in case.data(batch_size * 4)]
        reference = build(case, False)
        initial = weights(reference)
        uncapped = seconds(stock_fit, reference, batched(*data, batch_size))
        for label, method in (("halve and refit", halve_and_refit), ("oomguard", guard)):
            with room.leaving(budget):
                model, start = build(case, False), time.perf_counter()
                failures = method(model, *data, batch_size)
                lost = time.perf_counter() - start - uncapped
            wanted = weights(reference)
            distance = np.linalg.norm(weights(model) - wanted) / np.linalg.norm(wanted - initial)
            row(f"{factor}×", label, f"{lost:.1f}", failures, f"{distance:.1g}")


def growth(room, options):
    table("Growth", "Larger job", "Time per step", "Control", "Process memory", "Traces")
    case = replace(MODELS["lstm"], input_shape=(4, 4))
    traces = []

    class Counting(keras.layers.Layer):
        def call(self, x):
            traces.append(tf.inside_function())
            return x

    def counted(shape):
        return keras.Sequential([keras.Input((None, 4)), Counting(), case.network(shape)])

    def lengths(count):
        """400 steps of lengths that average the same, whatever their `count`."""
        spread = np.resize(np.linspace(1, 200, count).round(), 400).astype(int)
        batch = lambda length: (tf.zeros([1, length, 4]), tf.zeros([1], tf.int32))  # noqa: E731
        return tf.data.Dataset.from_tensor_slices(spread).map(batch), 400

    def arrays(samples):
        return *case.data(samples), 4

    jobs = {
        "10× the steps": ((dataset(case, 4, 200), 200), (dataset(case, 4, 2000), 2000)),
        "10× the samples": ((*arrays(800), 200), (*arrays(8000), 2000)),
        # A shape that comes more than ten times gets a faster trace of its own.
        "200 input shapes, against 40": (lengths(40), lengths(200)),
    }
    for name, (small, large) in jobs.items():
        model = build(replace(case, network=counted), False)

        def per_step(*job, model=model):
            return seconds(guarded_fit, model, *job[:-1]) / job[-1]

        traces.clear()
        per_step(*small)
        before = psutil.Process().memory_info().rss
        arms = [partial(per_step, *job) for job in (small, small, large)]
        _, *ratios = interleaved(options.rounds, *arms)
        grown = (psutil.Process().memory_info().rss - before) / MIB
        row(name, *ratios, f"{grown:+.0f} MiB", sum(traces))


SECTIONS = {"fits": fits, "too-large": too_large, "refit": refit, "growth": growth}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=30, help="the length of a too-large job")
    parser.add_argument("--grid", action="store_true", help="every model at every excess")
    parser.add_argument("--skip", type=int, default=0, help="how many too-large rows to leave out")
    options = parser.parse_args()
    logging.getLogger("oomguard").setLevel(logging.ERROR)
    room = Room()
    print(room)
    for name in options.sections or SECTIONS:
        SECTIONS[name](room, options)


if __name__ == "__main__":
    main()
