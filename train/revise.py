"""Teach a model to revise its own attempts, and see whether a chain of them beats a vote."""

from dataclasses import replace

import jax

from reasonjax.evaluation.evaluate import Result
from reasonjax.evaluation.settings import SearchOptions
from reasonjax.loop import Trained, open_run, starting_model, train
from reasonjax.loop.held_out import unseen_problems
from reasonjax.methods.revise import ReviseSettings, revise
from reasonjax.model import Model, is_from_scratch
from reasonjax.search import Searcher, search
from reasonjax.search.searcher import result
from reasonjax.tasks.load import load_task
from reasonjax.warm_start import warm_start


def main(settings: ReviseSettings) -> Trained:
    task = load_task(settings, hold_out=settings.eval_size)
    settings = settings.resolved(task, 5e-4 if is_from_scratch(settings.model) else 1e-5)

    def votes(model: Model) -> dict[str, Result]:
        sampling, key = settings.sampling(settings.temperature), jax.random.key(settings.seed)
        searcher = Searcher(model, task, sampling, key, options=SearchOptions(chains=1))
        problems, count = unseen_problems(task, settings), settings.revisions
        return {
            f"after, {count} in sequence": result(search(searcher, problems, "revise", count)),
            f"after, {count} in parallel": result(search(searcher, problems, "majority", count)),
        }

    with open_run("revise", settings, task) as run:
        model = starting_model(settings, task, warm_start(run, settings, task))
        return train(run, model, task, replace(revise(run, model, task, settings), controls=votes))
