"""Watching memory over a run, for the report, the epoch's logs and the leak warning."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

import psutil

from oomguard._devices.memory import Memory, forget_peak, measure, remeasure, reset_peak
from oomguard._report import Report, Reporter
from oomguard._sizes import MIB, format_size

_SECONDS_BETWEEN_READINGS = 0.25

# Growth counts as a leak when each of this many epochs in a row adds at least so much. Python's
# heap and TensorFlow's caches creep more than a device's pool does.
_LEAK_EPOCHS = 4
_LEAK_BYTES = {"device": MIB, "host": 8 * MIB}


class Monitor:
    """Reads the memory of the devices that a run's steps use, and keeps its `report`.

    Attributes:
        most_micro_batches: The most that a training batch of this epoch was split into.
        fatal_size: A size of training micro-batch that an earlier process died at.
        on_size: Is told each size of training micro-batch before it first runs.
    """

    def __init__(
        self,
        report: Report,
        fatal_size: int | None = None,
        on_size: Callable[[int], None] | None = None,
    ) -> None:
        self.report, self.fatal_size, self.on_size = report, fatal_size, on_size
        self.most_micro_batches = 1
        self._latest: dict[str, Memory] = {}
        self._peak = report.peak or 0
        self._first_run_peaks: dict[tuple[str, str, int], int] = {}  # By device, phase and size.
        self._largest_rerun: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()  # Each replica has a thread.
        self._last_reading = 0.0
        self._epoch_peak = 0
        self._held: dict[str, list[int]] = {place: [] for place in _LEAK_BYTES}
        self._warned_of_leak = False

    def is_due(self) -> bool:
        return time.monotonic() - self._last_reading > _SECONDS_BETWEEN_READINGS

    def read(self, device: str, *, new_peak: bool = False) -> Memory:
        """Measures `device`. With `new_peak`, the next reading's peak counts from now."""
        if device not in self._latest:
            reset_peak(device)  # An earlier peak is not this run's.
        memory = self._record(device, measure(device))
        if new_peak:
            forget_peak(device)
        return memory

    def glance(self, device: str) -> Memory:
        """As `read`, but it keeps the last capacity, so it does not ask the GPU's driver."""
        return self._record(device, remeasure(self._latest[device]))

    def note_xla_run(self, device: str, phase: str, batch_bytes: int, *, is_first: bool) -> None:
        """Keeps compiling and autotuning, which are part of a shape's first run, out of the peak.

        That run's peak stands only until a batch at least as large has run for a second time.
        """
        with self._lock:
            peaks, reruns = dict(self._first_run_peaks), self._largest_rerun
            if is_first:
                peaks[device, phase, batch_bytes] = remeasure(self._latest[device]).peak or 0
                forget_peak(device)
            else:
                reruns[device, phase] = max(reruns[device, phase], batch_bytes)
            self._first_run_peaks = {it: peaks[it] for it in peaks if it[2] > reruns[it[:2]]}

    def read_all(self, *, new_peak: bool = False) -> list[Memory]:
        return [self.read(device, new_peak=new_peak) for device in sorted(self._latest)]

    def _record(self, device: str, memory: Memory) -> Memory:
        self._latest[device], self._last_reading = memory, time.monotonic()
        if memory.in_use is None or memory.peak is None:
            in_use = peak = _resident()
            budget = memory.capacity + in_use
        else:
            in_use, budget = memory.in_use, memory.capacity
            self._peak = max(self._peak, memory.peak)
            peak = max([memory.peak, *self._first_run_peaks.values()])
            self.report.peak = max(self._peak, peak)
        self._epoch_peak = max(self._epoch_peak, memory.peak or peak)
        Reporter(self.report).reading(in_use, peak, budget)
        return memory

    def begin_epoch(self) -> None:
        self.read_all(new_peak=True)
        self._epoch_peak, self.most_micro_batches = 0, 1

    def end_epoch(self, step: int) -> dict[str, float]:
        """Returns the entries for the epoch's logs, and warns once of memory that keeps growing."""
        self.report._epochs += 1
        on_device = sum(memory.in_use or 0 for memory in self.read_all())
        for place, held in (("device", on_device), ("host", _resident())):
            history = self._held[place] = [*self._held[place][-_LEAK_EPOCHS:], held]
            if not self._warned_of_leak and keeps_growing(history, _LEAK_BYTES[place]):
                self._warned_of_leak = True
                rate = format_size((history[-1] - history[0]) / _LEAK_EPOCHS)
                reporter = Reporter(self.report, "train", step)
                reporter.event("leak", place=place, rate=rate, epochs=_LEAK_EPOCHS)
        peak = max([self._epoch_peak, *self._first_run_peaks.values()])
        return {
            "peak_memory_mib": round(peak / MIB, 1),
            "pieces": self.most_micro_batches,
        }


def keeps_growing(history: Sequence[int], least: int) -> bool:
    rises = [after - before for before, after in itertools.pairwise(history)]
    return len(rises) >= _LEAK_EPOCHS and min(rises[-_LEAK_EPOCHS:]) >= least


def _resident() -> int:
    return psutil.Process().memory_info().rss
