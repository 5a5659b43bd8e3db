"""Turns logged metrics into the geometry of line charts, whose size does not grow with a run.

Positions are percentages of the plot, so that the page can stretch it to any width.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from reasonjax.report.curves import Curve, Point
from reasonjax.report.runs import Run

POINTS = 100
COLOURS = 12  # in page.css
type Scale = Literal["linear", "fraction", "wide"]  # "wide" turns logarithmic where that helps

# In the order shown. Reward parts follow the reward, and unlisted metrics come last.
KNOWN: dict[str, tuple[str, str, Scale]] = {
    "accuracy": ("Learning", "Training accuracy", "fraction"),
    "reward": ("Learning", "Reward", "linear"),
    "loss": ("Learning", "Loss", "wide"),
    "kl": ("Learning", "KL to the reference, nats a token", "linear"),
    "entropy": ("Learning", "Entropy, nats a token", "linear"),
    "length": ("Learning", "Mean length, tokens", "linear"),
    "length_max": ("Learning", "Longest completion, tokens", "linear"),
    "truncated": ("Learning", "Truncated completions", "fraction"),
    "gradient_norm": ("Optimisation", "Gradient norm", "wide"),
    "learning_rate": ("Optimisation", "Learning rate", "linear"),
    "informative_groups": ("Optimisation", "Groups whose rewards differ", "fraction"),
    "clipped": ("Optimisation", "Clipped tokens", "fraction"),
    "sampler_gap": ("Optimisation", "Sampler's log-prob gap, mean", "wide"),
    "sampler_gap_max": ("Optimisation", "Sampler's log-prob gap, largest", "wide"),
    "tokens_per_second": ("Throughput", "Tokens a second", "linear"),
    "tokens": ("Throughput", "Tokens a step", "linear"),
    "sampled_tokens": ("Throughput", "Sampled tokens a step", "linear"),
    "step_seconds": ("Throughput", "Step, seconds", "wide"),
    "rollout_seconds": ("Throughput", "Rollout, seconds", "wide"),
    "reward_seconds": ("Throughput", "Rewards, seconds", "wide"),
    "update_seconds": ("Throughput", "Update, seconds", "wide"),
}


@dataclasses.dataclass(frozen=True)
class Series:
    """A metric in at most POINTS windows of consecutive steps. Each field is float[windows]."""

    first: np.ndarray
    last: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclasses.dataclass(frozen=True)
class Axis:
    place: Callable[[np.ndarray], np.ndarray]  # from values to percentages
    ticks: list[tuple[float, str]]  # place and label


@dataclasses.dataclass(frozen=True)
class Line:
    colour: int  # the run's index, or the line's among those of a curve
    points: str  # for an SVG polyline through the means
    band: str  # for an SVG polygon around each window's range
    readings: list[tuple[float, str, str]]  # place along the steps, the steps, the mean
    name: str = ""  # where the colour does not stand for a run


@dataclasses.dataclass(frozen=True)
class Chart:
    metric: str
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    across: str = "step"


def charts_by_section(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """A chart for every metric that has a finite value in some run."""
    logged = {name for run in runs for name in run.metrics} - {"step"}
    order = {name: place for place, name in enumerate(KNOWN)}
    longest = max(run.steps for run in runs)
    sections: dict[str, list[Chart]] = {}
    for name in sorted(logged, key=lambda name: (order.get(name.split("/")[0], math.inf), name)):
        base, _, part = name.partition("/")
        section, title, scale = KNOWN.get(base, ("Other metrics", base, "linear"))
        series = {
            index: windows(run.metrics["step"], run.metrics[name], math.ceil(longest / POINTS))
            for index, run in enumerate(runs)
            if name in run.metrics and not np.isnan(run.metrics[name]).all()
        }
        if series:
            chart = _chart(name, f"{title}: {part}" if part else title, scale, series)
            sections.setdefault(section, []).append(chart)
    return sections


def curve_chart(name: str, curve: Curve) -> Chart | None:
    """A recipe's own curve, with a colour for each line. None if it has no point to draw."""
    tables = {label: _drawable(points, curve.log_x) for label, points in curve.lines.items()}
    tables = {label: table for label, table in tables.items() if table.size}
    if not tables:
        return None
    every = np.concatenate(list(tables.values()))
    x = _curve_axis(every[:, 0], curve.log_x)
    y = _linear_axis(every[:, 1:].min(), every[:, 1:].max(), number)
    lines = []
    for colour, (label, table) in enumerate(tables.items()):
        across, (mean, low, high) = x.place(table[:, 0]), y.place(table[:, 1:].T)
        readings = [
            (round(float(place), 1), number(row[0]), number(row[1]))
            for place, row in zip(across, table, strict=True)
        ]
        band = _band(across, low, high) if (low < high).any() else ""
        lines.append(Line(colour % COLOURS, _path(across, mean), band, readings, label))
    return Chart(name, f"{curve.title}: {curve.y_label}", x, y, lines, curve.x_label)


def _drawable(points: list[Point], log_x: bool) -> np.ndarray:
    """Rows of x, y, low and high, in order of x. Without an interval, the last two are y."""
    table = np.array([dataclasses.astuple(point) for point in points], float).reshape(-1, 4)
    table[:, 2:] = np.where(np.isfinite(table[:, 2:]), table[:, 2:], table[:, 1:2])
    table = table[np.isfinite(table).all(axis=1) & ((table[:, 0] > 0) | (not log_x))]
    return table[np.argsort(table[:, 0], kind="stable")]


def _curve_axis(values: np.ndarray, log: bool) -> Axis:
    measured = np.unique(values)
    if not log or len(measured) == 1:
        return _linear_axis(measured[0], measured[-1], number)
    first, last = np.log(measured[[0, -1]])
    ticks = measured[:: math.ceil(len(measured) / 6)].tolist()
    return _axis(lambda values: 100 * (np.log(values) - first) / (last - first), ticks, number)


def windows(steps: np.ndarray, values: np.ndarray, width: int) -> Series:
    """Summarise the finite values of each `width` steps. The range keeps a spike in sight."""
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    _, starts, counts = np.unique((steps - 1) // width, return_index=True, return_counts=True)
    return Series(
        first=steps[starts],
        last=steps[starts + counts - 1],
        mean=np.add.reduceat(values, starts) / counts,
        low=np.minimum.reduceat(values, starts),
        high=np.maximum.reduceat(values, starts),
    )


def number(value: float) -> str:
    """Three significant figures, in the form that is quickest to read."""
    for size, suffix in ((1e12, None), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:.3g}".replace("e-0", "e-")


def _chart(metric: str, title: str, scale: Scale, series: dict[int, Series]) -> Chart:
    low = min(one.low.min() for one in series.values())
    high = max(one.high.max() for one in series.values())
    show = (lambda value: f"{number(100 * value)}%") if scale == "fraction" else number
    if scale == "wide" and 0 < 30 * low < high:
        y, title = _log_axis(low, high), f"{title} (log scale)"
    elif low == high or (scale == "fraction" and low >= 0):
        y = _linear_axis(min(low, 0), max(high, 0) if low or high else 1, show)
    else:
        y = _linear_axis(low, high, show)
    x = _step_axis(max(one.last[-1] for one in series.values()))
    lines = [_line(run, one, x, y, show) for run, one in series.items()]
    return Chart(metric, title, x, y, lines)


def _line(run: int, series: Series, x: Axis, y: Axis, show: Callable[[float], str]) -> Line:
    across = x.place((series.first + series.last) / 2)

    averaged = (series.first < series.last).any()
    readings = [
        (round(float(place), 1), f"{a:,.0f}" if a == b else f"{a:,.0f}-{b:,.0f}", show(mean))
        for place, a, b, mean in zip(across, series.first, series.last, series.mean, strict=True)
    ]
    mean, low, high = map(y.place, (series.mean, series.low, series.high))
    return Line(run, _path(across, mean), _band(across, low, high) if averaged else "", readings)


def _path(across: np.ndarray, up: np.ndarray) -> str:
    points = [f"{a:.1f},{100 - b:.1f}" for a, b in zip(across, up, strict=True)]
    return " ".join(points if len(points) > 1 else points * 2)  # a lone point draws nothing


def _band(across: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
    return _path(np.r_[across, across[::-1]], np.r_[high, low[::-1]])


def _round_gap(span: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that cuts `span` into at most five."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10) if 5.001 * factor * power >= span)


def _step_axis(last: float) -> Axis:
    last = max(last, 1)
    ticks = range(0, int(last) + 1, math.ceil(_round_gap(last)))
    return _axis(lambda steps: 100 * steps / last, ticks, number)


def _linear_axis(low: float, high: float, show: Callable[[float], str]) -> Axis:
    # Any narrower, and neighbouring ticks would agree in all three figures.
    gap = _round_gap(max(high - low, 0.05 * max(abs(low), abs(high))) or 1)
    first = math.floor(low / gap + 1e-9)
    last = max(math.ceil(high / gap - 1e-9), first + 1)
    ticks = [count * gap for count in range(first, last + 1)]
    return _axis(lambda values: 100 * (values / gap - first) / (last - first), ticks, show)


def _log_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 5))]
    return _axis(lambda values: 100 * (np.log10(values) - first) / (last - first), ticks, number)


def _axis(
    place: Callable[[np.ndarray], np.ndarray], ticks: Sequence[float], show: Callable[[float], str]
) -> Axis:
    places = place(np.array(ticks)).round(1).tolist()
    return Axis(place, list(zip(places, map(show, ticks), strict=True)))
