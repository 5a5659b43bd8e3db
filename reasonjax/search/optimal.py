"""The best strategy for each difficulty, chosen on half the problems and measured on the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reasonjax.evaluation.statistics import estimate
from reasonjax.search.sweep import Trial

BINS = 5
_SLACK = 1.1  # a trial that was aimed at a level may cost a little more


def compute_optimal(
    trials: Sequence[Trial], level: float, ease: np.ndarray, charge: float = 0, bins: int = BINS
) -> dict[str, Any] | None:
    """The result with at most `level` FLOPs a problem, of which `charge` went to finding `ease`.

    None if that leaves too little for any trial. A bin has few problems, so its ties go to the
    trial that is best over all the bins, and then to the cheapest.
    """
    affordable = [trial for trial in trials if trial.cost + charge <= _SLACK * level]
    if not affordable:
        return None
    affordable.sort(key=lambda trial: trial.cost)
    right = np.array([trial.right for trial in affordable])
    flops = np.array([trial.flops for trial in affordable])
    chosen = np.zeros(len(ease), int)
    order = np.argsort(ease, kind="stable")
    in_bin = np.empty(len(ease), int)
    in_bin[order] = np.arange(len(ease)) * bins // len(ease)
    for choosing, measured in (order[::2], order[1::2]), (order[1::2], order[::2]):
        overall = right[:, choosing].sum(axis=1) / (len(choosing) + 1)
        for number in range(bins):
            wins = right[:, choosing[in_bin[choosing] == number]].sum(axis=1)
            chosen[measured[in_bin[measured] == number]] = (wins + overall).argmax()
    each = np.arange(len(ease))
    spent = flops[chosen, each].sum() + charge * len(ease)
    return estimate(right[chosen, each].tolist()) | {"flops": int(spent)}
