"""Timing several ways to run one step. They take turns step by step, as a host's speed drifts."""

import gc
import time
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

import oomguard
from benchmarks.device import MIB
from oomguard._devices.memory import measure, reset_peak

# These steps trace, measure and plan again, so their times are left out.
WARM_UP = 3


@dataclass
class Arm:
    """One way to run the step.

    Attributes:
        cap: The free bytes that its first step gets. What a step keeps, such as slots, is deducted.
        seconds: The processor time and the wall time of each step.
    """

    name: str
    step: object
    cap: float | None = None
    peaks: list = field(default_factory=list)
    seconds: list = field(default_factory=list)

    def run(self, device, batch):
        # The other arms' weights and constants have cut the free memory into many blocks.
        with device.leaving(self.cap, crumbs=4 * MIB, blocks=512) if self.cap else nullcontext():
            gc.collect()
            before = measure().in_use
            if len(self.seconds) >= WARM_UP:
                # Capping leaves the caches cold and a core asleep, which training would not.
                self.step(*batch)
            reset_peak()
            processor, wall = time.process_time(), time.perf_counter()
            self.step(*batch)
            self.seconds.append((time.process_time() - processor, time.perf_counter() - wall))
            self.peaks.append(measure().peak - before)
            gc.collect()
            self.cap = self.cap and self.cap - (measure().in_use - before)
        gc.freeze()  # Each collection would otherwise walk every traced graph.

    def against(self, plain, rounds):
        """Returns the median ratios of processor time and of wall time, over the last rounds."""
        ratios = np.median(np.divide(self.seconds[-rounds:], plain.seconds[-rounds:]), axis=0)
        return [f"{ratio:.2f}" for ratio in ratios]

    def milliseconds(self, rounds):
        return f"{1000 * np.median(self.seconds[-rounds:], axis=0)[1]:.0f} ms"


def training_arm(name, loss_of, weights, optimizer, xla, cap=None, policy=None):
    """Returns a step that minimises `loss_of(x, y)`. It is guarded if it has a `cap`."""

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(x, y)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    if cap is None:
        optimizer.build(weights)
        return Arm(name, tf.function(step, autograph=False, jit_compile=xla))
    return Arm(name, oomguard.step(optimizer, policy=policy, jit_compile=xla)(step), cap)


def take_turns(arms, device, batch, rounds):
    for _ in range(WARM_UP + rounds):
        for arm in arms:
            arm.run(device, batch)
