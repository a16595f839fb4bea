"""Charts as plain data, and their drawing."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from ponder.core.run import Row

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's, for colour blindness
# For a log axis that spans up to this factor, where in each decade its ticks stand.
TICKS = {4: (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8), 10: (1, 1.5, 2, 3, 5, 7), 300: (1, 2, 5), math.inf: (1,)}
STYLE: Any = {
    "text.parse_math": False,  # a name may have dollar signs in it
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.edgecolor": "#d0d0d0",
    "legend.framealpha": 0.95,
}


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    band: Sequence[tuple[float, float]] = ()
    labels: Sequence[str] = ()
    look: Literal["line", "dashed", "dots", "star"] = "line"


@dataclass(frozen=True)
class Chart:
    name: str  # for its file
    title: str
    x_label: str
    y_label: str
    series: list[Series] = field(default_factory=list)
    log: bool = False
    shares: bool = True
    caption: str = ""


def series(name: str, rows: Sequence[Row], x: str, y: str = "accuracy", label: str | None = None) -> Series:
    """The rows that have both values. Accuracies bring their intervals."""
    rows = [row for row in rows if row.get(x) is not None and row.get(y) is not None]
    band = [(row["ci_low"], row["ci_high"]) for row in rows if y == "accuracy" and "ci_low" in row]
    labels = [str(row[label]) for row in rows if label and row[label] is not None]
    return Series(name, [row[x] for row in rows], [row[y] for row in rows], band, labels)


def draw(chart: Chart, kind: str) -> bytes:
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": chart.name}):
        figure = Figure(figsize=(5.6, 3.7))
        figure.subplots_adjust(0.13, 0.14, 0.97, 0.9)
        axes = figure.subplots()
        shown = [each for each in chart.series if each.x]
        for index, each in enumerate(shown):
            _plot(axes, each, COLOURS[index % len(COLOURS)])
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        axes.set_title(chart.title, loc="left", fontweight="bold")
        _scale(axes, chart, [x for each in shown for x in each.x])
        if len(shown) > 1:
            axes.legend(fontsize=9)
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=160, metadata={"Date": None} if kind == "svg" else None)
        return file.getvalue()


def _plot(axes: Axes, each: Series, colour: str) -> None:
    if each.look in ("dots", "star"):
        marker, size = ("*", 180) if each.look == "star" else ("o", 14)
        axes.scatter(each.x, each.y, size, marker=marker, color=colour, label=each.name, zorder=3)
    else:
        line, marker = "--" if each.look == "dashed" else "-", "o" if len(each.x) <= 20 else ""
        axes.plot(each.x, each.y, linestyle=line, marker=marker, markersize=4, color=colour, label=each.name)
    if each.band:
        lows, highs = zip(*each.band, strict=True)
        if len(set(each.x)) > 1:
            axes.fill_between(each.x, lows, highs, color=colour, alpha=0.15, linewidth=0)
        else:
            axes.vlines(each.x, lows, highs, color=colour)
    for x, y, label in zip(each.x, each.y, each.labels, strict=False):
        axes.annotate(label, (x, y), (-5, 6), textcoords="offset points", ha="right", fontsize=8, color=colour)


def _scale(axes: Axes, chart: Chart, xs: list[float]) -> None:
    if chart.log and min(xs) > 0:
        axes.set_xscale("log")
        axes.set_xlim(min(xs) / 1.2, max(xs) * 1.2)
        ticks = next(each for span, each in TICKS.items() if max(xs) / min(xs) <= span)
        axes.xaxis.set_major_locator(LogLocator(subs=ticks))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if all(y >= 0 for each in chart.series for y in each.y):  # a reward may be negative
        axes.set_ylim(bottom=0)
    if chart.shares:
        # Few heights, so that charts side by side tend to share one.
        axes.set_ylim(top=next((top for top in (0.1, 0.3) if axes.get_ylim()[1] <= top), 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _short(value: float) -> str:
    size, unit = next(each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if value >= each[0] or not each[1])
    return f"{value / size:g}{unit}"
