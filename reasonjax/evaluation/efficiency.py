"""How many times more data a baseline needs than a method, to be as accurate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

type Accuracies = Mapping[int, float]  # by amount of training data

_LEVELS = 50


@dataclass(frozen=True)
class Efficiency:
    """Above 1, the method needs less data. Curves that do not overlap give only a bound."""

    factor: float
    kind: Literal["about", "at least", "at most", "unknown"]
    accuracies: tuple[float, float]  # the range over which the curves were compared

    def __str__(self) -> str:
        return "unknown" if self.kind == "unknown" else f"{self.kind} {self.factor:.2g}x"


def data_efficiency(method: Accuracies, baseline: Accuracies) -> Efficiency:
    """The geometric mean of n_baseline(a) / n_method(a), over the accuracies a that both cross.

    n(a) is where a curve first reaches a, on straight lines in log n. Nothing is extrapolated.
    """
    ours, theirs = method[min(method)], baseline[min(baseline)]
    low, high = max(ours, theirs), min(max(method.values()), max(baseline.values()))

    def log_ratio(accuracy: float) -> float:
        return log_needed(baseline, accuracy) - log_needed(method, accuracy)

    if low < high:
        levels = low + (high - low) * (np.arange(_LEVELS) + 0.5) / _LEVELS
        mean = np.mean([log_ratio(level) for level in levels])
        return Efficiency(float(np.exp(mean)), "about", (low, high))
    if ours == theirs:
        return Efficiency(float("nan"), "unknown", (low, low))
    # One curve starts at that accuracy, and might have reached it with less.
    factor = float(np.exp(log_ratio(low)))
    return Efficiency(factor, "at least" if ours > theirs else "at most", (low, low))


def log_needed(curve: Accuracies, accuracy: float) -> float:
    """log n(a), held within the amounts that were tried."""
    amounts = sorted(curve)
    logs, found = np.log(amounts), np.array([curve[amount] for amount in amounts])
    if not (found >= accuracy).any():
        return logs[-1]
    first = int(np.argmax(found >= accuracy))
    crossing = slice(max(first - 1, 0), first + 1)
    return float(np.interp(accuracy, found[crossing], logs[crossing]))
