"""Train a policy and a PRM, then compare every way of spending test-time compute at equal cost."""

from dataclasses import dataclass

import jax

from reasonjax.config import narrowed, require_at_least
from reasonjax.errors import UserError
from reasonjax.evaluation.settings import ScaleOptions
from reasonjax.loop import Trained, display, stage, starting_model
from reasonjax.loop.verifier_settings import VerifierSettings
from reasonjax.methods.revise import ReviseSettings, revise
from reasonjax.model import Model
from reasonjax.search import Searcher, Verifier
from reasonjax.search.compare import compare
from reasonjax.search.sweep import Sweep
from reasonjax.supervision import Results, Supervision, supervise
from reasonjax.verifiers.load import load_scorer


@dataclass(frozen=True, kw_only=True)
class ScalingSettings(VerifierSettings, ScaleOptions):
    revise_steps: int | None = None
    """Updates that turn a copy of the policy into a reviser. By default, a tenth of --steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ScaleOptions.__post_init__(self)
        require_at_least(self, revise_steps=1)
        if self.harder_data:
            raise UserError("This recipe has one test. Give --eval-data instead of --harder-data.")


def main(settings: ScalingSettings) -> Trained:
    with supervise("scaling", settings) as work:
        if work.from_file:
            raise UserError("This recipe samples its own solutions. Give --data a set of problems.")
        solutions = work.solutions(steps=True)
        reviser = None
        if "revise" in settings.strategies(has_verifier=True, has_reviser=True):
            reviser = train_reviser(work, settings.revise_steps or max(settings.steps // 10, 1))
        return work.train("prm", solutions, lambda prm: measure(work, settings, prm, reviser))


def train_reviser(work: Supervision, steps: int) -> str:
    given, rate = work.settings, (work.settings.learning_rate or 0) / 4
    settings = narrowed(
        given, ReviseSettings, steps=steps, learning_rate=rate, samples=max(given.samples, 2)
    )
    model = starting_model(settings, work.task, given.generator or work.start)
    return stage(
        work.run,
        "revise",
        settings,
        work.task,
        model,
        lambda run: revise(run, model, work.task, settings),
    ).folder


def measure(work: Supervision, options: ScaleOptions, prm: Model, reviser: str | None) -> Results:
    settings, task = work.settings, work.task
    verifier = Verifier(load_scorer(prm, reduction=settings.reduction), prm, settings.reduction)
    sampling, key = settings.sampling(settings.temperature), jax.random.key(settings.seed)

    def sweep_of(model: Model) -> Sweep:
        searcher = Searcher(model, task, sampling, key, verifier, options)
        return Sweep(searcher, task.held_out, max(options.budgets))

    revising = sweep_of(settings.load_model(reviser)) if reviser else None
    found = compare(sweep_of(work.generator()), options, display.say, revising)
    for name, curve in found.curves().items():
        work.run.plot(name, curve)
    for name, samples in found.samples.items():
        work.run.log(settings.steps, f"after, {name}", samples, None)
    return found.results
