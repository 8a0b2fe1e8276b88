"""Running a batch's micro-batches through a TF1 graph, ahead of the run that makes its update."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._graph.walk import ancestors
from oomguard._integrations.tf1.batch import Feeds, Window
from oomguard._integrations.tf1.gradients import GradientSums, Measured
from oomguard._integrations.tf1.sketch import sample_of, sketches_agree

Run = Callable[[Any, Feeds], Any]
Bounds = Sequence[tuple[int, int]]

# For each total, a micro-batch's value and its count.
_Measures = dict[Measured, tuple[Any, int]]


class GraphAccumulation:
    """Fills `sums` from a batch's micro-batches. Make it before the graph is finalised."""

    def __init__(self, sums: GradientSums, window: Window) -> None:
        self._sums, self._window = sums, window
        self._totals = list(sums.totals.values())
        self._clear = tf.group([total.initializer for total in sums.sums])
        self._sketch = [sample_of(total) for total in sums.sums]
        self._backward = ancestors(sums.micro_batch_ends, window.inputs)

        # The backward pass needs some totals, such as a divisor, and the count of every mean.
        fed = {total.reduction.op for total in self._totals}
        read = ancestors(sums.micro_batch_ends, {*window.inputs, *fed})
        read |= ancestors([total.value for total in self._totals], {*window.inputs, *fed})
        self._needed = [total for total in self._totals if total.reduction.op in read]
        rounds: dict[int, list[Measured]] = {}
        for total in self._totals:
            if total in self._needed or total.reduction.is_mean:
                depth = len(ancestors([total.value], window.inputs) & fed)
                rounds.setdefault(depth, []).append(total)
        self._rounds = [rounds[depth] for depth in sorted(rounds)]
        self._last: tuple[Bounds, list[_Measures]] | None = None
        self._is_steady = False

    def __call__(self, run: Run, feeds: Feeds, bounds: Bounds) -> Feeds:
        """Returns the feeds under which the graph's update and loss are the whole batch's."""
        # `_survey` costs a forward pass, so reuse the last batch's counts and divisors while they
        # hold steady. If that guess proves wrong, the batch runs again.
        last = self._last[1] if self._last and self._last[0] == bounds else None
        guess = last if self._is_steady else None
        survey = guess or self._survey(run, feeds, bounds)
        measures, rows = self._accumulate(run, feeds, bounds, survey)
        self._is_steady = last is not None and self._agree(last, measures)
        self._last = bounds, measures
        if guess and not self._is_steady:
            return self(run, feeds, bounds)

        update = {**self._window.at(bounds[-1]), **_combined(self._totals, measures)}
        for (_, whole), parts in zip(self._sums.sparse, zip(*rows, strict=True), strict=True):
            values, indices = map(np.concatenate, zip(*parts, strict=True))
            update |= {whole.values: values, whole.indices: indices}
        return update

    def halves_agree(self, run: Run, feeds: Feeds, size: int) -> bool:
        """Whether the first `size` samples give the same gradients together and in two halves."""
        sketches = []
        for bounds in ([(0, size)], [(0, size // 2), (size // 2, size)]):
            update = self(run, feeds, bounds)
            parts = run(self._sketch, {})
            parts += [update[whole.values].sum(axis=0) for _, whole in self._sums.sparse]
            sketches.append(np.concatenate([np.ravel(part).astype(float) for part in parts]))
        return sketches_agree(sketches[:1], sketches[1:], self._backward)

    def pair_agrees(self, run: Run, feeds: Feeds) -> bool:
        """Whether two samples give the same loss together and apart. It takes no gradients."""
        sketches = []
        for bounds in ([(0, 2)], [(0, 1), (1, 2)]):
            known = feeds | _combined(self._needed, self._survey(run, feeds, bounds))
            found = (run(_fetches(self._totals), known | self._window.at(it)) for it in bounds)
            measures = [dict(zip(self._totals, it, strict=True)) for it in found]
            sketches.append(list(_combined(self._totals, measures).values()))
        return sketches_agree(sketches[0], sketches[1], self._backward)

    def _survey(self, run: Run, feeds: Feeds, bounds: Bounds) -> list[_Measures]:
        """Measures what the backward pass must know in advance, inner reductions first."""
        survey: list[_Measures] = [{} for _ in bounds]
        known: Feeds = {}
        for totals in self._rounds:
            for rows, measures in zip(bounds, survey, strict=True):
                found = run(_fetches(totals), {**feeds, **known, **self._window.at(rows)})
                measures.update(zip(totals, found, strict=True))
            known |= _combined(totals, survey)
        return survey

    def _accumulate(
        self, run: Run, feeds: Feeds, bounds: Bounds, survey: list[_Measures]
    ) -> tuple[list[_Measures], list[Any]]:
        """Returns each micro-batch's measures and its sparse gradients."""
        sums, size = self._sums, bounds[-1][1]
        sparse = [(own.values, own.indices) for own, _ in sums.sparse]
        feeds = {**feeds, **_combined(self._needed, survey)}
        measures, rows = [], []
        run(self._clear, {sums.share: 0.0})
        for index, (start, stop) in enumerate(bounds):
            # Each gradient is scaled by its micro-batch's share, so a regulariser counts once.
            # `factor` corrects that scale for the gradient that flows through each reduction.
            share = (stop - start) / size
            own = {sums.share: share, **self._window.at((start, stop))}
            for total in self._totals:
                part = _parts(total, survey)[index] if total.reduction.is_mean else 1.0
                own[total.factor] = part / share
            found, own_rows, _ = run((_fetches(self._totals), sparse, sums.additions), feeds | own)
            measures.append(dict(zip(self._totals, found, strict=True)))
            rows.append(own_rows)
        return measures, rows

    def _agree(self, before: list[_Measures], now: list[_Measures]) -> bool:
        return all(
            old[total][1] == new[total][1]
            and (total not in self._needed or np.array_equal(old[total][0], new[total][0]))
            for old, new in zip(before, now, strict=True)
            for totals in self._rounds
            for total in totals
        )


def _fetches(totals: Sequence[Measured]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    return [(total.value, total.count) for total in totals]


def _parts(total: Measured, measures: list[_Measures]) -> list[float]:
    """Each micro-batch's part of a mean's values."""
    counts = [int(measured[total][1]) for measured in measures]
    return [count / max(sum(counts), 1) for count in counts]


def _combined(totals: Sequence[Measured], measures: list[_Measures]) -> Feeds:
    """Returns each reduction's value for the whole batch."""
    feeds = {}
    for total in totals:
        values = [np.asarray(measured[total][0], float) for measured in measures]
        if total.reduction.is_mean:
            pairs = zip(values, _parts(total, measures), strict=True)
            values = [value * part for value, part in pairs if part] or values[:1]
        feeds[total.output] = np.sum(values, axis=0)
    return feeds
