"""Draws the chart of memory over time that `Report.plot` returns."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomguard._sizes import MIB

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 8


def draw(
    readings: Sequence[tuple[float, int, int, int]], decisions: Sequence[tuple[float, str, str]]
) -> "Figure":
    """Draws (seconds, in use, peak, budget) readings and (seconds, action, message) decisions."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("`Report.plot` needs Matplotlib: pip install matplotlib") from error

    labelled = decisions[:_MOST_LABELS]
    figure = Figure(figsize=(8, 3.4 + 0.2 * len(labelled)), dpi=120, layout="constrained")
    axes = figure.subplots()
    seconds = [reading[0] for reading in readings]
    in_use, peak, budget = ([reading[i] / MIB for reading in readings] for i in (1, 2, 3))
    axes.step(seconds, budget, where="post", color="0.2", linestyle="--", label="budget")
    axes.fill_between(seconds, peak, step="pre", color="C0", alpha=0.35, lw=0, label="peak")
    axes.fill_between(seconds, in_use, step="pre", color="C0", lw=0, label="between steps")

    for number, (moment, _, _) in enumerate(decisions, 1):
        axes.axvline(moment, color="C3", linewidth=1)
        if number <= _MOST_LABELS:
            place = (moment, 1 - 0.07 * ((number - 1) % 3 + 1))
            axes.annotate(f" {number}", place, xycoords=("data", "axes fraction"), color="C3")
    notes = [
        f"{number}  {textwrap.shorten(message, 115)}"
        for number, (_, _, message) in enumerate(labelled, 1)
    ]
    # Messages hold users' layer names, in which Matplotlib must not read "$" as math.
    figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize=8, parse_math=False)
    axes.set(xlabel="seconds", ylabel="MiB", xlim=(0, None), ylim=(0, 1.3 * max(budget, default=1)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return figure
