"""Time against memory: oomguard's recomputation, `tf.recompute_grad` by hand, and `RematScope`.

python -m benchmarks.recompute [--xla] [--rounds N] [MODEL ...]
python -m benchmarks.recompute --planning

oomguard runs under a real cap, which leaves it the gradients' memory and a share of the rest of the
plain step's peak. The others run with memory to spare. A model's arms take turns in one process.
"""

import argparse
import logging
import time
from functools import partial

from benchmarks.device import MIB, Device, in_a_new_process  # Configures TensorFlow, so first.

# isort: split

import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.arms import training_arm
from benchmarks.large_models import JOBS, resnet
from benchmarks.models import keras
from benchmarks.timing import row, table
from oomguard._execution.collector import collector_paused
from oomguard._execution.recompute.recomputation import Recomputation
from oomguard._execution.recompute.staged import StagedFunction
from oomguard._footprint.peak import StepMemory

# The share of the activations' memory, and whether checkpoints may go to the host.
CAPS = ((2 / 3, False), (1 / 2, False), (1 / 3, True))
TRANSFORMER_CAPS = ((1 / 2, False), (1 / 3, False), (1 / 5, False))
logging.getLogger("oomguard").setLevel(logging.CRITICAL)


def directly(block, x):
    return block(x, training=True)


def by_hand(blocks):
    def call(block, x):
        if not any(block is wrapped for wrapped in blocks):
            return directly(block, x)
        return tf.recompute_grad(lambda x: directly(block, x))(x)

    return call


def loss_of(network, call, x, y):
    logits = network.forward(x, call)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def gradients_of(network, call, x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(network, call, x, y)
    return tape.gradient(loss, network.weights)


def built(job):
    network = job.build()
    network.forward(tf.constant(job.data()[0][:1]), directly)
    return network


def arm(name, network, call, xla, cap=None, offload=False):
    loss, optimizer = partial(loss_of, network, call), keras.optimizers.SGD(1e-4)
    policy = oomguard.Policy(offload=offload, require_exact=True)
    return training_arm(name, loss, network.weights, optimizer, xla, cap, policy)


def rivals(job, network, xla):
    blocks = network.blocks
    yield arm("`tf.recompute_grad`, first half", network, by_hand(blocks[: len(blocks) // 2]), xla)
    yield arm("`tf.recompute_grad`, every block", network, by_hand(blocks), xla)
    for mode in ("activations", "full") if hasattr(keras, "RematScope") else ():
        with keras.RematScope(mode=mode):
            scoped = built(job)
        yield arm(f"`RematScope`, {mode}", scoped, directly, xla)


def compare(name, xla, rounds):
    device, job = Device(), JOBS[name]
    network, batch = built(job), [tf.constant(part) for part in job.data()]
    gradients = sum(weight.numpy().nbytes for weight in network.weights)
    plain = arm("Plain", network, directly, xla)
    for _ in range(3):
        plain.run(device, batch)
    activations = np.median(plain.peaks) - gradients

    arms = [
        arm(
            f"oomguard, capped at {share:.2f}{', host allowed' * offload}",
            *(network, directly, xla, gradients + activations * share, offload),
        )
        for share, offload in (TRANSFORMER_CAPS if name == "transformer" else CAPS)
    ]
    running, refusals = [plain, *arms, *rivals(job, network, xla)], []
    for _ in range(1 + rounds):  # The first round traces and plans, so its times are left out.
        for each in list(running):
            try:
                each.run(device, batch)
            except (oomguard.OutOfMemoryError, ValueError, TypeError) as error:
                running.remove(each)
                refusals.append((each.name, "", "", "", f"raises `{type(error).__name__}`"))

    title = (
        f"{name}: {activations / MIB:.0f} MiB of activations, {gradients / MIB:.0f} of gradients"
    )
    table(title, "Arm", "Activations' peak", "Processor time", "Wall time", "Notes")
    for other in running[1:]:
        share = (max(other.peaks[1:]) - gradients) / activations
        row(other.name, f"{share:.2f}", *other.against(plain, rounds), notes_on(other))
    for refusal in refusals:
        row(*refusal)


def notes_on(arm):
    if arm.cap is None:
        return ""
    report = arm.step.report
    schedule = report.plan.recompute
    expected = f"expected {schedule.slowdown:.2f}; " if schedule else ""
    host = f"{schedule.host_bytes / MIB:.0f} MiB on the host; " if schedule else ""
    return f"{expected}{host}failed allocations: {report.failed_allocations}"


def planning():
    columns = "Operations", "Trace", "Estimate", "Schedule", "Trace the stages"
    table("Processor seconds, for half the memory", "Model", *columns)
    for depth in (50, 152):
        row(f"ResNet{depth}", *_planning_steps(resnet(depth)))


@collector_paused()  # As it is while a guarded step is planned.
def _planning_steps(job):
    network, batch = built(job), job.data()
    specs = [tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in batch]
    shapes, times = [part.shape for part in batch], [time.process_time()]

    def timed(result):
        times.append(time.process_time())
        return result

    step = tf.function(lambda x, y: gradients_of(network, directly, x, y), autograph=False)
    function = timed(step.get_concrete_function(*specs))
    memory = StepMemory.of(function, jit_compile=False)
    peak, recomputation = timed(memory.peak(shapes)), Recomputation(memory)
    schedule = timed(recomputation.scheduler(shapes).cheapest(peak // 2))
    timed(StagedFunction(function, schedule))
    return len(memory.program.nodes), *(f"{seconds:.1f}" for seconds in np.diff(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(JOBS))
    parser.add_argument("--xla", action="store_true", help="compile the step with XLA")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps for each arm")
    parser.add_argument("--planning", action="store_true", help="time the planning instead")
    options = parser.parse_args()
    print(Device())
    if options.planning:
        planning()
    for name in () if options.planning else options.names or JOBS:
        in_a_new_process(compare, name, options.xla, options.rounds)


if __name__ == "__main__":
    main()
