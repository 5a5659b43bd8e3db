"""From settings to curves: all that `reasonjax scale` does."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from etils import epath

from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import Result, evaluate
from reasonjax.evaluation.power_law import fit
from reasonjax.evaluation.settings import BudgetSettings, CheckpointSettings
from reasonjax.measure import folder
from reasonjax.measure.problems import problems_to_measure
from reasonjax.model import load_model, read_spec
from reasonjax.nn.params import count, declare
from reasonjax.report.curves import Curve, Point
from reasonjax.report.runs import read_run
from reasonjax.run_folder import manifest
from reasonjax.sampler import Sampling
from reasonjax.sampler.weights import load_policy
from reasonjax.search import Searcher, load_verifier
from reasonjax.search.compare import compare
from reasonjax.search.sweep import Sweep

type Tell = Callable[[str], None]


def sweep_budgets(settings: BudgetSettings, tell: Tell = lambda message: None) -> dict[str, Result]:
    """Each strategy's result at the last budget's cost, with the fit to its curve."""
    policies = [settings.model, settings.reviser, settings.larger]
    task, problems = problems_to_measure(settings, policies, settings.verifier, tell)
    sampling = Sampling(
        settings.max_tokens or task.max_tokens, settings.temperature, stop=settings.stop
    )
    settings.strategies(bool(settings.verifier), bool(settings.reviser))
    folder.claim(settings.out)
    key, verifier = jax.random.key(settings.seed), None
    if settings.verifier:
        load = partial(load_model, layout=settings.layout, trainable=False)
        verifier = load_verifier(settings.verifier, task, load, settings.reduction)

    def sweep_of(name: str) -> Sweep:
        model = load_policy(name, layout=settings.layout)
        searcher = Searcher(model, task, sampling, key, verifier, settings)
        return Sweep(searcher, problems, max(settings.budgets))

    others = (sweep_of(name) if name else None for name in policies[1:])
    found = compare(sweep_of(settings.model), settings, tell, *others)
    folder.save("scale", settings, problems, found.samples, found.results, found.curves())
    return found.results


def sweep_checkpoints(
    settings: CheckpointSettings, tell: Tell = lambda message: None
) -> dict[str, Result]:
    """The greedy result of each checkpoint that a run kept."""
    from reasonjax.checkpoint import whole_steps

    task, problems = problems_to_measure(settings, [settings.model], None, tell)
    steps = whole_steps(epath.Path(settings.model) / "checkpoints")
    if len(steps) < 2:
        raise UserError(
            f"{settings.model} has fewer than two checkpoints. "
            "Train with --keep-checkpoints, and choose how many with --checkpoint-every."
        )
    folder.claim(settings.out)
    sampling, line = Sampling(settings.max_tokens or task.max_tokens, 0, stop=settings.stop), {}
    for step in steps:
        tell(f"Evaluating step {step}")
        model = load_policy(settings.model, layout=settings.layout, step=step)
        found = evaluate(model, task, problems, sampling, key=jax.random.key(0))
        line[f"step {step}"] = found.result() | training_cost(epath.Path(settings.model), step)
    results, curves = training_curves(line)
    folder.save("scale", settings, problems, {}, results, curves)
    return results


def training_cost(run: epath.Path, step: float = np.inf) -> Counter[str]:
    """Tokens trained on, and FLOPs: weights x (6 x those + 2 x the tokens sampled for RL).

    It counts the run up to `step`, and all of its stages.
    """
    metrics = read_run(run, "", with_samples=False).metrics
    trained, sampled = (
        int(np.nansum(metrics[name][metrics["step"] <= step])) if name in metrics else 0
        for name in ("tokens", "sampled_tokens")
    )
    weights = count(declare(read_spec(str(run)))) if trained else 0
    cost = Counter(training_tokens=trained, training_flops=weights * (6 * trained + 2 * sampled))
    for stage in run.glob(f"stages/*/{manifest.FILE}"):
        cost.update(training_cost(stage.parent))
    return cost


def training_curves(line: dict[str, Result]) -> tuple[dict[str, Result], dict[str, Curve]]:
    """The results, with the fit on the last; and their curves."""
    points, last = list(line.values()), list(line)[-1]
    found = fit([one["training_flops"] for one in points], [one["accuracy"] for one in points])
    label = f"greedy, exponent {found['exponent']:.2f}" if found else "greedy"

    def curve(unit: str, name: str) -> Curve:
        drawn = [Point(one[unit], one["accuracy"], one["low"], one["high"]) for one in points]
        return Curve("Training compute", name, "accuracy", {label: drawn}, log_x=True)

    curves = {
        "training-flops": curve("training_flops", "training FLOPs"),
        "training-tokens": curve("training_tokens", "tokens trained on"),
    }
    return line | ({last: line[last] | {"fit": found}} if found else {}), curves
