"""How good a verifier's scores are. Intervals are 95%, and take the problem as the unit.

`problems`, where taken, names each item's problem; without it, every item has its own.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from reasonjax.data.step_labels import NO_ERROR
from reasonjax.evaluation.statistics import estimate
from reasonjax.report.curves import Curve, Point

type Result = dict[str, Any]  # an entry of summary.json's "results"
type Numbers = Sequence[float] | np.ndarray
type Problems = Sequence[Hashable] | None

RESAMPLES = 1000
BINS = 10


def first_error(step_scores: Numbers, threshold: float = 0.5) -> int:
    """The first step that scores under the threshold, or NO_ERROR."""
    return next((i for i, score in enumerate(step_scores) if score < threshold), NO_ERROR)


def first_error_f1(
    predicted: Sequence[int], actual: Sequence[int], problems: Problems = None
) -> Result:
    """ProcessBench's F1 (Zheng et al. 2024): the harmonic mean of two accuracies.

    `erroneous`: of solutions with an error, those whose first error was named exactly.
    `error_free`: of solutions without one, those in which none was named. Both kinds must occur.
    """
    hit, faulty = np.equal(predicted, actual), np.not_equal(actual, NO_ERROR)
    _require_both(faulty)
    return _resampled(lambda weights: _f1(hit, faulty, weights), len(hit), problems) | {
        "erroneous": estimate(hit[faulty].tolist()),
        "error_free": estimate(hit[~faulty].tolist()),
    }


def auc(scores: Numbers, right: Sequence[bool], problems: Problems = None) -> Result:
    """The chance that a right item outscores a wrong one, with a tie as a half. Chance is 0.5."""
    is_right = np.asarray(right, bool)
    _require_both(is_right)
    rank = np.unique(scores, return_inverse=True)[1]

    def area(weights: np.ndarray) -> float:
        good, bad = (np.bincount(rank, weights * kind) for kind in (is_right, ~is_right))
        return good @ (np.cumsum(bad) - bad / 2) / (good.sum() * bad.sum())

    return _resampled(area, len(rank), problems)


def calibration_error(chances: Numbers, right: Sequence[bool], problems: Problems = None) -> Result:
    """Expected calibration error: over ten equal bins, the mean |chance given - share right|."""
    bins, excess = _bins(chances), np.subtract(chances, right)

    def error(weights: np.ndarray) -> float:
        return np.abs(np.bincount(bins, weights * excess)).sum() / weights.sum()

    return _resampled(error, len(bins), problems)


def calibration_curve(chances: Numbers, right: Sequence[bool]) -> Curve:
    """The share that was right in each bin of chances. Its intervals take items as independent."""
    bins, given, was_right = _bins(chances), np.asarray(chances), np.asarray(right)
    points = [
        _point(float(given[bins == one].mean()), estimate(was_right[bins == one].tolist()))
        for one in np.unique(bins)
    ]
    lines = {"verifier": points, "calibrated": [Point(0, 0), Point(1, 1)]}
    return Curve("Calibration", "score", "share right", lines)


def best_of_n(scores: Sequence[Numbers], right: Sequence[Sequence[bool]], n: int) -> Result:
    """How often the best-scoring of n samples is right. Both are [problem][sample].

    Exact over all subsets of n among the M samples: the one of rank r, from 1 at the bottom, wins
    with chance C(r-1, n-1) / C(M, n). Samples that tie share their chances.
    """
    return estimate([_best_of_n(*problem, n) for problem in zip(scores, right, strict=True)])


def majority_of_n(
    answers: Sequence[Sequence[str | None]], right: Sequence[Sequence[bool]], n: int
) -> Result:
    """How often the commonest answer of n samples is right. Both are [problem][sample].

    None does not vote, and answers that tie share the win. Subsets are drawn at random, with a
    fixed seed, and use every sample equally often, so n = 1 and n = all are exact.
    """
    rng = np.random.default_rng(0)
    return estimate([_majority_of_n(*one, n, rng) for one in zip(answers, right, strict=True)])


def selection_curve(
    scores: dict[str, Sequence[Numbers]],
    answers: Sequence[Sequence[str | None]],
    right: Sequence[Sequence[bool]],
) -> Curve:
    """Best-of-N for each named verifier, beside majority vote, at N = 1, 2, 4, ... and all."""
    samples = min(map(len, right))
    sizes = sorted({2**power for power in range(samples.bit_length())} | {samples})
    lines = {
        name: [_point(n, best_of_n(scored, right, n)) for n in sizes]
        for name, scored in scores.items()
    }
    lines["majority"] = [_point(n, majority_of_n(answers, right, n)) for n in sizes]
    return Curve("Choosing one of N samples", "samples", "accuracy", lines, log_x=True)


def _best_of_n(scores: Numbers, right: Sequence[bool], n: int) -> float:
    _require_enough(len(scores), n)
    _, rank, ties = np.unique(scores, return_inverse=True, return_counts=True)
    # The chance that all n lie among the lowest k is C(k, n) / C(M, n), for each k = M, ..., 0.
    k = np.arange(len(scores), 0, -1)
    among_lowest = np.cumprod([1, *(np.maximum(k - n, 0) / k)])[::-1]
    wins = np.diff(among_lowest[[0, *np.cumsum(ties)]])
    return min(1.0, float(wins @ (np.bincount(rank, np.asarray(right, float)) / ties)))


def _majority_of_n(
    answers: Sequence[str | None], right: Sequence[bool], n: int, rng: np.random.Generator
) -> float:
    samples = len(answers)
    _require_enough(samples, n)
    numbers = {answer: number for number, answer in enumerate(dict.fromkeys([None, *answers]))}
    said = np.array([numbers[answer] for answer in answers])
    orders = [rng.permutation(samples) for _ in range(max(1, 256 // samples))]
    windows = (np.arange(samples)[:, None] + np.arange(n)) % samples
    subsets = np.concatenate([order[windows] for order in orders])  # [subset, n]
    cells = said[subsets] + len(numbers) * np.arange(len(subsets))[:, None]
    votes = np.bincount(cells.ravel())[cells] * (said[subsets] > 0)  # for each member's answer
    wins = votes == votes.max(axis=1, keepdims=True)
    return float(((wins * np.asarray(right)[subsets]).sum(axis=1) / wins.sum(axis=1)).mean())


def _f1(hit: np.ndarray, faulty: np.ndarray, weights: np.ndarray) -> float:
    found, passed = (weights @ (hit & kind) / (weights @ kind) for kind in (faulty, ~faulty))
    return 2 * found * passed / (found + passed) if found + passed else 0.0


def _resampled(measure: Callable[[np.ndarray], float], items: int, problems: Problems) -> Result:
    """A measure of weighted items, with the interval from drawing whole problems again."""
    numbers: dict[Hashable, int] = {}
    named = range(items) if problems is None else problems
    owner = np.array([numbers.setdefault(problem, len(numbers)) for problem in named])
    rng, count = np.random.default_rng(0), len(numbers)
    draws = (np.bincount(rng.integers(count, size=count), None, count) for _ in range(RESAMPLES))
    with np.errstate(invalid="ignore"):  # a draw that lacks a kind of item has no measure
        again = [measure(draw[owner].astype(float)) for draw in draws]
    value = float(measure(np.ones(items)))
    low, high = np.nanquantile(again, [0.025, 0.975]).tolist()
    return {"value": value, "low": min(low, value), "high": max(high, value), "n": items}


def _bins(chances: Numbers) -> np.ndarray:
    return np.minimum(np.multiply(chances, BINS).astype(int), BINS - 1)


def _point(x: float, result: Result) -> Point:
    return Point(x, result["accuracy"], result["low"], result["high"])


def _require_both(kind: np.ndarray) -> None:
    if kind.all() or not kind.any():
        raise ValueError("This measure needs both right and wrong items.")


def _require_enough(samples: int, n: int) -> None:
    if not 1 <= n <= samples:
        raise ValueError(f"Cannot choose among {n} of {samples} samples.")
