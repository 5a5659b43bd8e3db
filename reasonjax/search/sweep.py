"""Strategies at rising budgets, each held to what best-of-N costs."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from reasonjax.batch import power_of_two
from reasonjax.data.problem import Problem
from reasonjax.evaluation.settings import BY_SELECTION, MAX_SAMPLES, Strategy
from reasonjax.rollouts import Rollout, sample
from reasonjax.search.searcher import Found, Searcher, records, result
from reasonjax.search.select import select
from reasonjax.search.strategies import search

_TOLERANCE, _CORRECTIONS = 0.05, 3  # for the cost at the last level


@dataclass(frozen=True)
class Trial:
    """One way of answering all the problems."""

    result: dict[str, Any]
    right: np.ndarray  # for each problem
    flops: np.ndarray
    records: list[dict[str, Any]]

    @classmethod
    def of(cls, found: Sequence[Found], **labels: int) -> "Trial":
        right = np.array([one.chosen.correct for one in found])
        flops = np.array([one.cost.flops for one in found], float)
        return cls(result(found) | labels, right, flops, records(found))

    @property
    def cost(self) -> float:
        return float(self.flops.mean())


class Sweep:
    """Of one model on some problems. The three ways of selecting share their samples."""

    def __init__(self, searcher: Searcher, problems: Sequence[Problem], most: int) -> None:
        self.searcher, self.problems = searcher, problems
        self._most, self._drawn = most, Rollout([], [[]])

    def trial(self, strategy: Strategy, samples: int) -> Trial:
        if strategy not in BY_SELECTION:
            return Trial.of(
                search(self.searcher, self.problems, strategy, samples), samples=samples
            )
        if samples > len(self._drawn.groups[0]):
            one, count = self.searcher, power_of_two(max(samples, self._most))
            self._drawn = sample(
                one.model, one.task, self.problems, one.sampling, samples=count, key=one.key
            )
        first = Rollout(self._drawn.prompts, [group[:samples] for group in self._drawn.groups])
        return Trial.of(select(self.searcher, first, strategy), samples=samples)

    def greedy(self, think_budget: int | None = None) -> Trial:
        sampling = dataclasses.replace(
            self.searcher.sampling, temperature=0, think_budget=think_budget
        )
        searcher = dataclasses.replace(self.searcher, sampling=sampling)
        return Trial.of(search(searcher, self.problems, "majority", 1))

    def at_costs(self, strategy: Strategy, levels: Sequence[float]) -> list[Trial]:
        """A trial near each level of FLOPs a problem. N is chosen by cost alone."""
        trials = {1: self.trial(strategy, 1)}
        for level in levels[:-1]:
            _approach(trials, level, lambda samples: self.trial(strategy, samples))
        for _ in range(1 + _CORRECTIONS):
            _approach(trials, levels[-1], lambda samples: self.trial(strategy, samples))
        last = min(trials, key=lambda samples: abs(trials[samples].cost - levels[-1]))
        return [trials[samples] for samples in sorted(trials) if samples <= last]

    def difficulty(self, samples: int) -> tuple[dict[str, np.ndarray], float]:
        """How easy each problem is, from samples of their own; and the FLOPs that this took."""
        apart = dataclasses.replace(self.searcher, key=jax.random.fold_in(self.searcher.key, 2**31))
        found = search(apart, self.problems, "best-of-n", samples)
        ease = {
            "predicted": np.array([np.mean(one.scores) for one in found]),
            "oracle": np.array([np.mean([a.correct for a in one.candidates]) for one in found]),
        }
        return ease, Trial.of(found).cost


def _approach(trials: dict[int, Trial], level: float, run: Callable[[int], Trial]) -> None:
    """Add the trial whose cost should be `level`, on the line between its two neighbours."""
    costs = {0: 0.0} | {samples: trial.cost for samples, trial in trials.items()}
    if any(abs(cost / level - 1) <= _TOLERANCE for cost in costs.values()):
        return
    above = min((samples for samples in costs if costs[samples] > level), default=max(costs))
    below = max(samples for samples in costs if samples < above)
    slope = (costs[above] - costs[below]) / (above - below)
    wanted = round(above + (level - costs[above]) / slope) if slope > 0 else 2 * above
    if (wanted := min(max(wanted, 1), MAX_SAMPLES)) not in trials:
        trials[wanted] = run(wanted)
