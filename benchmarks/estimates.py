"""Compares `oomguard.estimate` with the peak that the capped CPU allocator measures in `fit`.

python -m benchmarks.estimates [--xla] [--held-out] [--growing] [MODEL ...]
"""

import argparse
import multiprocessing
import os
import statistics
from functools import partial

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    TF_CPU_ALLOCATOR_USE_BFC="true",
    TF_CPU_BFC_MEM_LIMIT_IN_MB="4096",
    TF_ENABLE_ONEDNN_OPTS="0",
    TF_CPP_MIN_LOG_LEVEL="2",
)

import tensorflow as tf

import oomguard
from benchmarks.models import CASES, HELD_OUT, MODELS, keras

MIB = 2**20
POOL_MIB = int(os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"])
STEPS = 8


def measured_peak(name, batch_size, xla, growing):
    """Returns the most bytes in use during `fit`."""
    if not growing:
        # One region, as on a GPU by default. The allocator's first 2 MiB are a region already.
        tf.raw_ops.Empty(shape=[(POOL_MIB - 2) * MIB // 4], dtype=tf.float32)
    case = CASES[name]
    model = case.build(case.input_shape, xla)
    # Adding zero moves the arrays into the allocator, where a GPU would have its batch.
    x, y = (part if part is None else tf.constant(part) + 0 for part in case.data(batch_size))
    batches = tf.data.Dataset.from_tensors(x if y is None else (x, y)).repeat(STEPS)
    tf.config.experimental.reset_memory_stats("CPU:0")
    model.fit(batches, verbose=0, shuffle=False)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"]


def estimated_peak(name, batch_size, xla):
    case = CASES[name]
    builder = partial(case.build, jit_compile=xla)
    return oomguard.estimate(builder, *case.data(1), batch_size=batch_size).peak


def in_new_process(function, *arguments):
    """What earlier models leave in the pool cuts it into gaps, which pad a later one's peak."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--xla", action="store_true", help="compile the step with XLA")
    parser.add_argument("--held-out", action="store_true", help="the models not used for tuning")
    parser.add_argument("--growing", action="store_true", help="let the pool grow by regions")
    parser.add_argument("--rounds", type=int, default=3, help="measurements for each median")
    arguments = parser.parse_args()

    print(f"TensorFlow {tf.__version__}, {keras.__name__} {keras.__version__}, XLA {arguments.xla}")
    print(f"{'model':<18}{'batch':>6}{'measured':>12}{'estimated':>12}{'error':>9}{'spread':>9}")
    errors = []
    for name in arguments.names or (HELD_OUT if arguments.held_out else MODELS):
        for size in CASES[name].batch_sizes:
            job = name, size, arguments.xla
            estimated = in_new_process(estimated_peak, *job)
            peaks = [
                in_new_process(measured_peak, *job, arguments.growing)
                for _ in range(arguments.rounds)
            ]
            measured = statistics.median(peaks)
            errors.append(estimated / measured - 1)
            sizes = f"{measured / MIB:>8.1f} MiB{estimated / MIB:>8.1f} MiB"
            spread = max(peaks) / min(peaks) - 1
            print(f"{name:<18}{size:>6}{sizes}{errors[-1]:>+9.1%}{spread:>9.0%}", flush=True)
    print(
        f"median error {statistics.median(map(abs, errors)):.1%}, "
        f"worst {max(errors, key=abs):+.1%}, "
        f"under-estimates {sum(error < 0 for error in errors)} of {len(errors)}, "
        f"by over 5% {sum(error < -0.05 for error in errors)}"
    )


if __name__ == "__main__":
    main()
