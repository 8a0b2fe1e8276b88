"""What passes between a guarded Estimator run and each of its attempts."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oomguard._compat.keras.object_state import ObjectState
from oomguard._compat.keras.sizing import global_state
from oomguard._integrations.tf1.resizing import Resizing


@dataclass(frozen=True)
class Plan:
    """How to run each batch.

    Attributes:
        accumulate: If false, each piece makes an update of its own.
        obstacle: Why the pieces cannot accumulate, when the policy would have them.
        fixed_size: The size of every piece, for a `model_fn` that cannot leave it open.
    """

    pieces: int = 1
    accumulate: bool = True
    obstacle: str | None = None
    min_batch_size: int = 1
    fixed_size: int | None = None
    resizing: Resizing | None = None


@dataclass
class Progress:
    """How far a run has come, over all its attempts.

    Attributes:
        first_step: The global step that the user's call started from.
        step: The one that the latest attempt started from.
        batch: How many batches of the input had been trained on by then.
        runs: How many updates it has made since, each adding `stride` to the global step.
        batch_size: The number of samples in the largest batch seen.
        fingerprint: Of the input's first batch.
    """

    first_step: int | None = None
    step: int = 0
    batch: int = 0
    runs: int = 0
    stride: int = 1
    runs_per_batch: int = 1
    batch_size: int | None = None
    fingerprint: bytes | None = None

    @property
    def reached(self) -> int:
        return self.step + self.runs * self.stride

    def resume_at(self, step: int) -> None:
        if self.first_step is None:
            self.first_step = step
        elif self.stride:
            self.batch += (step - self.step) // (self.stride * self.runs_per_batch)
        self.step, self.runs, self.runs_per_batch = step, 0, 1


class AbandonedError(Exception):
    """Leaves `Estimator.train` with a graph that is built, and is not going to run."""


class CannotSplitError(Exception):
    """Says why a batch has no pieces, as a clause."""


class CannotAccumulateError(Exception):
    """Says why a graph's pieces cannot share an update, as a clause."""


def random_state() -> Callable[[], None]:
    """Returns what lets a second graph draw the seeds and orders that the first one drew."""
    python, numpy = random.getstate(), np.random.get_state()
    keras = ObjectState(getattr(owner, name) for owner, name in global_state())

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        keras.restore()

    return restore
