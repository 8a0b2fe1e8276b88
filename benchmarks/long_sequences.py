"""One long sequence: oomguard's chunks against the plain step, and against remedies by hand.

python -m benchmarks.long_sequences [--xla] [--rounds N] [JOB ...]
python -m benchmarks.long_sequences --longest MIB

oomguard runs under a real cap, which leaves it the gradients' memory and a share of the rest of the
plain step's peak. The others run with memory to spare. A job's arms take turns in one process.
"""

import argparse
import logging
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from benchmarks.device import MIB, Device, finishes_in, in_a_new_process  # Configures TensorFlow.

# isort: split

import numpy as np
import tensorflow as tf

from benchmarks.arms import WARM_UP, take_turns, training_arm
from benchmarks.models import keras
from benchmarks.timing import row, table

logging.getLogger("oomguard").setLevel(logging.CRITICAL)
HEADS = 4
LENGTHS = 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384


class Job(NamedTuple):
    """A decoder, its sequence, and the share of its activations' memory that oomguard gets."""

    length: int
    words: int
    width: int
    depth: int
    share: float


JOBS = {
    "logits": Job(4096, 32_000, 64, 0, 1 / 8),
    "attention": Job(4096, 64, 64, 1, 1 / 12),
    "decoder": Job(4096, 16_000, 64, 4, 1 / 50),
}


def directly(function, *whole, rows=()):
    return function(*whole, *rows)


def by_chunks(size, function, *whole, rows=()):
    """Runs `function` on so many `rows` at a time, in a loop whose gradient runs it again.

    `whole` must hold every other tensor that needs a gradient.
    """
    count = rows[0].shape[0] // size

    def parts(tensors, at):
        return [tf.reshape(it, [count, size, *it.shape[1:]])[at] for it in tensors]

    def joined(array):
        stacked = array.stack()
        return tf.reshape(stacked, [count * size, *stacked.shape[2:]])

    def loop(body, *start):
        options = {"parallel_iterations": 1, "maximum_iterations": count}
        return tf.while_loop(lambda at, *_: at < count, body, (0, *start), **options)[1:]

    @tf.custom_gradient
    def run(first, *shared):
        def forward(at, results):
            return at + 1, results.write(at, function(*shared, *parts([first, *rows[1:]], at)))

        def gradient(upstream):
            def backward(at, of_rows, *totals):
                own, *others = parts([first, *rows[1:]], at)
                with tf.GradientTape() as tape:
                    tape.watch([own, *shared])
                    result = function(*shared, own, *others)
                found = tape.gradient(result, [own, *shared], parts([upstream], at)[0])
                return at + 1, of_rows.write(at, found[0]), *map(tf.add, totals, found[1:])

            zeros = map(tf.zeros_like, shared)
            of_rows, *totals = loop(backward, tf.TensorArray("float32", count), *zeros)
            return joined(of_rows), *totals

        return joined(*loop(forward, tf.TensorArray("float32", count))), gradient

    return run(rows[0], *map(tf.convert_to_tensor, whole))


def attend(keys, values, queries, positions):
    scores = tf.einsum("qhd,khd->hqk", queries * queries.shape[-1] ** -0.5, keys)
    is_past = positions[:, None] >= tf.range(keys.shape[0])
    return tf.einsum("hqk,khd->qhd", tf.nn.softmax(tf.where(is_past, scores, -1e9)), values)


def feed_forward(up, down, x):
    return tf.nn.gelu(x @ up) @ down


def token_losses(kernel, x, labels):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ kernel)


def normalized(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6)


class Decoder:
    """A causal language model for a batch of one sequence."""

    def __init__(self, job):
        self.weights, width = [], job.width
        self.table, self.kernel = self._new(job.words, width), self._new(width, job.words)
        shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
        self.blocks = [[self._new(*shape) for shape in shapes] for _ in range(job.depth)]

    def _new(self, *shape):
        self.weights.append(tf.Variable(tf.random.normal(shape, stddev=0.05)))
        return self.weights[-1]

    def loss(self, ids, labels, call=directly, wrap=lambda block: block):
        x = tf.gather(tf.convert_to_tensor(self.table), ids[0])
        for weights in self.blocks:
            x = wrap(partial(self._block, weights, call))(x)
        return tf.reduce_mean(call(token_losses, self.kernel, rows=(normalized(x), labels[0])))

    @staticmethod
    def _block(weights, call, x):
        *projections, out, up, down = weights
        h, length = normalized(x), x.shape[0]
        queries, keys, values = (tf.reshape(h @ it, [length, HEADS, -1]) for it in projections)
        mixed = call(attend, keys, values, rows=(queries, tf.range(length)))
        x += tf.reshape(mixed, x.shape) @ out
        return x + call(feed_forward, up, down, rows=(normalized(x),))


WAYS = {
    "Plain": {},
    "`tf.recompute_grad` on every block": {"wrap": tf.recompute_grad},
    "Chunks by hand": {"call": partial(by_chunks, 64)},
    "Both by hand": {"call": partial(by_chunks, 16), "wrap": tf.recompute_grad},
}


def arm(name, model, xla, cap=None):
    loss = partial(model.loss, **WAYS.get(name, {}))
    return training_arm(name, loss, model.weights, keras.optimizers.SGD(1e-4), xla, cap)


def text(job):
    ids = np.random.default_rng(0).integers(0, job.words, (1, job.length + 1), "int32")
    return tf.constant(ids[:, :-1]), tf.constant(ids[:, 1:])


def compare(name, xla, rounds):
    device, job = Device(), JOBS[name]
    model, batch = Decoder(job), text(job)
    gradients = sum(weight.numpy().nbytes for weight in model.weights)
    plain = arm("Plain", model, xla)
    for _ in range(2):
        plain.run(device, batch)
    activations = plain.peaks[-1] - gradients
    guarded = arm("oomguard", model, xla, gradients + activations * job.share)
    arms = [plain, guarded, arm("Chunks by hand", model, xla)]
    take_turns(arms, device, batch, rounds)

    title = f"{name}: {activations / MIB:.0f} MiB of activations, capped at 1/{1 / job.share:.0f}"
    table(title, "Arm", "Activations' peak", "Processor time", "Wall time", "Notes")
    report = guarded.step.report
    notes = f"expected {report.plan.recompute.slowdown:.2f}; failed: {report.failed_allocations}"
    for other in arms[1:]:
        share = activations / (max(other.peaks[WARM_UP:]) - gradients)
        row(other.name, f"1/{share:.0f}", *other.against(plain, rounds), notes * (other is guarded))


def two_steps(name, length, mib, xla):
    """Trains on one sequence of `length`. The weights count against the memory too."""
    job = JOBS["decoder"]._replace(length=length)
    step = arm(name, Decoder(job), xla, mib * MIB if name == "oomguard" else None).step
    for _ in range(2):
        step(*text(job))


def longest(mib, xla):
    """Tries `LENGTHS`, each in a process of its own. An arm starts where the last one ended."""
    table(f"The decoder's longest sequence in {mib} MiB", "Arm", "Tokens")

    def fits(name, length):
        return finishes_in(mib * MIB, partial(two_steps, name, length, mib, xla))

    best = 0
    for name in (*WAYS, "oomguard"):
        longer = takewhile(partial(fits, name), (it for it in LENGTHS if it > best))
        before, best = best, max(longer, default=best)
        row(name, best if best > before else f"under {next(it for it in LENGTHS if it > best)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--xla", action="store_true", help="compile the step with XLA")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps for each arm")
    parser.add_argument("--longest", type=int, metavar="MIB", help="find the longest sequences")
    arguments = parser.parse_args()
    if arguments.longest:
        longest(arguments.longest, arguments.xla)
    for name in () if arguments.longest else arguments.names or JOBS:
        in_a_new_process(compare, name, arguments.xla, arguments.rounds)


if __name__ == "__main__":
    main()
