"""Draws the README's chart: a small panel of bars for each row."""

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.job import OURS
from benchmarks.rows import Row
from benchmarks.runner import Results
from benchmarks.tables import rounded

_CHARTED = (
    "tar",
    "tar-first",
    "large",
    "gzip",
    "jpeg",
    "cold-large",
    "mount-large",
    "http-large",
    "reset",
    "items",
    "tensors",
    "memory-large",
)
_COLUMNS, _MOST_BARS = 3, 4
_ACCENT, _MUTED, _INK, _FAINT_INK = "#d9480f", "#adb5bd", "#212529", "#6c757d"
# With a fixed salt, equal figures give an equal file.
_STYLE = {"font.size": 9, "svg.hashsalt": "benchmarks", "text.color": _INK, "ytick.labelcolor": _INK}


def _panel(axes: Axes, row: Row, figures: dict[str, float]) -> None:
    names = sorted(figures, key=figures.__getitem__, reverse=row.more_is_better)
    values = [figures[name] for name in names]
    labels = ["this package" if name == OURS else name for name in names]
    bars = axes.barh(labels, values, 0.68, color=[_ACCENT if name == OURS else _MUTED for name in names])
    axes.bar_label(bars, [rounded(value) for value in values], padding=3)
    axes.set(xlim=(0, 1.35 * max(values)), ylim=(_MOST_BARS - 0.5, -0.5), xticks=[])
    axes.set_title(row.title, loc="left", fontsize=9.5, fontweight="bold", pad=17)
    better = "more" if row.more_is_better else "less"
    axes.text(0, 1.04, f"{row.unit}, {better} is better", transform=axes.transAxes, color=_FAINT_INK, fontsize=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: Results, path: Path) -> None:
    rows = [row for row in results if row.name in _CHARTED] or list(results)
    lines = math.ceil(len(rows) / _COLUMNS)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(11.5, 1.85 * lines), facecolor="white")
        figure.set_layout_engine("constrained", w_pad=0.12, h_pad=0.12)
        for place, row in enumerate(rows, 1):
            _panel(figure.add_subplot(lines, _COLUMNS, place), row, results[row])
        figure.savefig(path, metadata={"Date": None, "Creator": None})
