"""What test-time compute buys: each strategy's curve, and their results at equal cost."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reasonjax.evaluation.efficiency import log_needed
from reasonjax.evaluation.evaluate import Result
from reasonjax.evaluation.power_law import fit
from reasonjax.evaluation.settings import NEED_NO_VERIFIER, ScaleOptions, Strategy
from reasonjax.report.curves import Curve, Point
from reasonjax.search.optimal import compute_optimal
from reasonjax.search.sweep import Sweep, Trial

_SHOWN = 16  # answers of each strategy in samples.jsonl


@dataclass
class Comparison:
    results: dict[str, Result] = field(default_factory=dict)
    lines: dict[str, list[Result]] = field(default_factory=dict)
    samples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def add(self, name: str, line: Sequence[Result]) -> None:
        """A curve, whose last point is its result."""
        self.lines[name] = list(line)
        found = fit([one["flops"] / one["n"] for one in line], [one["accuracy"] for one in line])
        self.results[name] = line[-1] | ({"fit": found} if found else {})

    def curves(self) -> dict[str, Curve]:
        def curve(unit: str, label: str) -> Curve:
            lines = {
                self._label(name): [
                    Point(one[unit] / one["n"], one["accuracy"], one["low"], one["high"])
                    for one in line
                    if unit in one
                ]
                for name, line in self.lines.items()
            }
            return Curve("Test-time compute", label, "accuracy", lines, log_x=True)

        return {
            "test-time-flops": curve("flops", "FLOPs a problem, the verifier's included"),
            "test-time-tokens": curve("tokens", "generated tokens a problem"),
        }

    def _label(self, name: str) -> str:
        found = self.results[name].get("fit")
        return f"{name}, exponent {found['exponent']:.2f}" if found else name


def compare(
    sweep: Sweep,
    options: ScaleOptions,
    tell: Callable[[str], None],
    reviser: Sweep | None = None,
    larger: Sweep | None = None,
) -> Comparison:
    """Costs are matched to best-of-N's at each of --budgets, or with no verifier to the vote's."""
    comparison, has_verifier = Comparison(), sweep.searcher.verifier is not None
    comparison.add("greedy", [sweep.greedy().result])
    ruler: Strategy = "best-of-n" if has_verifier else "majority"
    trials = {ruler: [sweep.trial(ruler, samples) for samples in sorted(set(options.budgets))]}
    levels = [trial.cost for trial in trials[ruler]]
    for strategy in options.strategies(has_verifier, reviser is not None):
        tell(f"Sweeping {strategy}.")
        if strategy not in trials:
            own = reviser if reviser and strategy == "revise" else sweep
            trials[strategy] = own.at_costs(strategy, levels)
        comparison.add(strategy, [trial.result for trial in trials[strategy]])
        comparison.samples[strategy] = trials[strategy][-1].records[:_SHOWN]
    if reviser:  # its training also makes it a better policy, which this control shares
        control: Strategy = "weighted" if has_verifier else NEED_NO_VERIFIER[0]
        comparison.add(
            "reviser, not revising", [t.result for t in reviser.at_costs(control, levels)]
        )
    every = [trial for own in trials.values() for trial in own]
    if has_verifier and options.difficulty_samples:
        _add_optimal(comparison, sweep, every, levels, options.difficulty_samples)
    if has_verifier and len(trials) > 1:
        comparison.results["compute saved"] = _saving(trials)
    if options.think_budgets:
        _add_thinking(comparison, sweep, options.think_budgets)
    if larger:
        _add_larger(comparison, larger, every, levels)
    return comparison


def _add_optimal(
    comparison: Comparison, sweep: Sweep, trials: list[Trial], levels: list[float], samples: int
) -> None:
    ease, cost = sweep.difficulty(samples)
    for name, kind, charge in (
        ("compute-optimal", "predicted", cost),
        ("compute-optimal, difficulty given", "oracle", 0),
    ):
        line = [compute_optimal(trials, level, ease[kind], charge) for level in levels]
        if points := [point for point in line if point]:
            comparison.add(name, points)


def _saving(trials: dict[Strategy, list[Trial]]) -> Result:
    """Best-of-N's cost over the best other strategy's, to first reach best-of-N's last accuracy."""
    curves = {
        name: {round(trial.cost): trial.result["accuracy"] for trial in own}
        for name, own in trials.items()
    }
    ruler, last = curves.pop("best-of-n"), trials["best-of-n"][-1].result
    needs = {
        name: log_needed(curve, last["accuracy"])
        for name, curve in curves.items()
        if max(curve.values()) >= last["accuracy"]
    }
    factors = {
        name: math.exp(log_needed(ruler, last["accuracy"]) - log) for name, log in needs.items()
    }
    best = max(factors, key=factors.__getitem__, default=None)
    return {"value": best and factors[best], "n": last["n"], "strategy": best, "factors": factors}


def _add_thinking(comparison: Comparison, sweep: Sweep, budgets: Sequence[int]) -> None:
    line = [sweep.greedy(budget).result | {"budget": budget} for budget in sorted(set(budgets))]
    comparison.add("thinking", line)
    comparison.results |= {f"thinking, {one['budget']} tokens": one for one in line}


def _add_larger(
    comparison: Comparison, larger: Sweep, trials: list[Trial], levels: list[float]
) -> None:
    """The small model's search is chosen on other problems, within the larger's greedy cost."""
    greedy = larger.greedy()
    comparison.add("larger model, greedy", [greedy.result])
    alone = Sweep(dataclasses.replace(larger.searcher, verifier=None), larger.problems, 1)
    comparison.add("larger model, majority", [t.result for t in alone.at_costs("majority", levels)])
    if found := compute_optimal(trials, greedy.cost, np.zeros(len(greedy.right)), bins=1):
        comparison.results["search, at the larger model's cost"] = found
