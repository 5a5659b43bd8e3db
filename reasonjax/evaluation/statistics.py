"""Estimates with 95% intervals. The problem is the unit: its samples are not independent."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

Z = 1.959964  # 95% of a normal distribution lies within this many deviations


def estimate(scores: Sequence[float]) -> dict[str, Any]:
    """The mean p of one score in [0, 1] for each of n problems, with Wilson's interval:

        (p + z^2/2n  +-  z * sqrt(p(1-p)/n + z^2/4n^2)) / (1 + z^2/n)

    p(1-p) is the variance of scores that are 0 or 1, and an upper bound on that of any others,
    so for averages over samples the interval errs on the wide side.
    """
    n = len(scores)
    p = math.fsum(scores) / n
    centre = p + Z**2 / (2 * n)
    radius = Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))
    low, high = ((centre + side * radius) / (1 + Z**2 / n) for side in (-1, 1))
    # Rounding must not push a bound past the estimate, or out of [0, 1].
    return {"accuracy": p, "low": max(0.0, min(low, p)), "high": min(1.0, max(high, p)), "n": n}


def count_categories(categories: Iterable[str]) -> dict[str, int]:
    """Commonest first."""
    return dict(Counter(categories).most_common())


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The unbiased estimate, 1 - C(n-c, k) / C(n, k), that one of k samples is right.

    From Chen et al. 2021, for c right among n >= k independent samples.
    """
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority(answers: Sequence[str | None], weights: Sequence[float] | None = None) -> int:
    """The index of the first sample with the commonest answer; the earliest answer wins a tie.

    `weights` make votes unequal. None does not vote. With no votes, the first sample is delivered.
    """
    votes: dict[str, float] = {}
    for answer, weight in zip(answers, weights or [1] * len(answers), strict=True):
        if answer is not None:
            votes[answer] = votes.get(answer, 0) + weight
    return answers.index(max(votes, key=votes.__getitem__)) if votes else 0
