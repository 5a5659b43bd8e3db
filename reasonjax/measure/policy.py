"""From settings to results: all that `reasonjax eval` does."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import jax

from reasonjax.config import narrowed
from reasonjax.data.problem import Problem
from reasonjax.evaluation import prompting
from reasonjax.evaluation.evaluate import (
    Evaluation,
    Result,
    control_results,
    equal_budget_evaluations,
    evaluate,
    require_measurable,
)
from reasonjax.evaluation.settings import EvalSettings
from reasonjax.measure import folder
from reasonjax.measure.problems import problems_to_measure
from reasonjax.model import load_model
from reasonjax.report.curves import Curve
from reasonjax.rollouts import Rollout
from reasonjax.run_folder.files import Record
from reasonjax.sampler import Sampling
from reasonjax.sampler.weights import load_policy
from reasonjax.scorers import Attempt, Scorer
from reasonjax.search import Searcher, Verifier, load_verifier, search, searcher
from reasonjax.tasks.task import Task
from reasonjax.verifiers import selection
from reasonjax.verifiers.assess import scored_record
from reasonjax.verifiers.labelling import by_answer

type Tell = Callable[[str], None]
type Measured = tuple[dict[str, Result], dict[str, list[Record]], dict[str, Curve]]


def run_evaluation(settings: EvalSettings, tell: Tell = lambda message: None) -> dict[str, Result]:
    """The model's results and the task's controls, by name. `tell` hears of notes and progress."""
    task, asked = problems_to_measure(
        settings, [settings.model, settings.base], settings.verifier, tell
    )
    settings = settings.resolved(task.max_tokens)
    problems, sampling = _prompted(task, asked, settings), _sampling(settings)
    require_measurable(problems, sampling, settings.samples or 1)
    folder.claim(settings.out)
    measure = _votes if settings.search in (None, "majority") else _search
    results, records, curves = measure(settings, task, problems, sampling, tell)
    results |= control_results(task, problems)
    folder.save("eval", settings, problems, records, results, curves)
    return results


def _sampling(settings: EvalSettings) -> Sampling:
    stop = (*settings.stop, prompting.FEW_SHOT_STOP) if settings.shots else settings.stop
    return narrowed(settings, Sampling, stop=stop)


def _verifier(settings: EvalSettings, task: Task) -> Verifier | None:
    if not settings.verifier:
        return None
    load = partial(load_model, layout=settings.layout, trainable=False)
    return load_verifier(settings.verifier, task, load, settings.reduction)


def _search(
    settings: EvalSettings, task: Task, problems: list[Problem], sampling: Sampling, tell: Tell
) -> Measured:
    assert settings.search and settings.samples
    tell(f"Answering {len(problems):,} problems by {settings.search}, N = {settings.samples}")
    model, key = load_policy(settings.model, layout=settings.layout), jax.random.key(settings.seed)
    verifier = _verifier(settings, task)
    if verifier and settings.prompting != "plain":
        verifier = verifier.reading(dict(zip(map(id, problems), task.held_out, strict=False)))
    given = Searcher(model, task, sampling, key, verifier, settings)
    found = search(given, problems, settings.search, settings.samples)
    result = searcher.result(found) | {"samples": settings.samples}
    return {settings.search: result}, {settings.search: searcher.records(found)}, {}


def _votes(
    settings: EvalSettings, task: Task, problems: list[Problem], sampling: Sampling, tell: Tell
) -> Measured:
    evaluations = _evaluations(settings, task, problems, sampling, tell)
    results = {name: evaluation.result() for name, evaluation in evaluations.items()}
    records = {name: evaluation.records() for name, evaluation in evaluations.items()}
    curves = {}
    if verifier := _verifier(settings, task):
        tell(f"Scoring the samples with {settings.verifier}")
        for vote in (name for name in evaluations if "vote of" in name):
            best = vote.replace("vote of", "best of")
            results[best], curves[best.replace(" ", "-")], records[vote] = _best_of_n(
                verifier.scorer, task.held_out[: len(problems)], evaluations[vote]
            )
    return results, records, curves


def _evaluations(
    settings: EvalSettings,
    task: Task,
    problems: list[Problem],
    sampling: Sampling,
    tell: Tell,
) -> dict[str, Evaluation]:
    """The policies leave memory when this returns, which makes room for a verifier."""
    samples = settings.samples or 1
    tell(f"Loading {settings.model}")
    model, key = load_policy(settings.model, layout=settings.layout), jax.random.key(settings.seed)
    tell(
        f"Answering {len(problems):,} problems of {settings.eval_data or settings.data} "
        f"x {samples}, up to {sampling.max_tokens} tokens"
    )
    if settings.base:
        base = load_policy(settings.base, layout=settings.layout)
        return equal_budget_evaluations(base, model, task, problems, sampling, samples, key)
    name = f"vote of {samples}" if samples > 1 else "sampled" if sampling.temperature else "greedy"
    return {name: evaluate(model, task, problems, sampling, samples=samples, key=key)}


def _prompted(task: Task, problems: list[Problem], settings: EvalSettings) -> list[Problem]:
    if settings.prompting == "zero-shot":
        return list(map(prompting.zero_shot, problems))
    if settings.shots:
        candidates = task.train or task.held_out[len(problems) :]
        examples = prompting.choose_examples(candidates, problems, settings.shots, settings.seed)
        return [prompting.few_shot(problem, examples) for problem in problems]
    return problems


def _best_of_n(
    scorer: Scorer, problems: Sequence[Problem], evaluation: Evaluation
) -> tuple[Result, Curve, list[Record]]:
    """The verifier's pick among the vote's samples. It reads `problems` without any examples."""
    samples = zip(problems, evaluation.completions, evaluation.verdicts, strict=True)
    groups = [
        [Attempt(problem, *sample) for sample in zip(completions, verdicts, strict=True)]
        for problem, completions, verdicts in samples
    ]
    rollout = Rollout([], groups)
    scores = rollout.score(scorer)
    results, curve = selection.compare(rollout, {"verifier": scores})
    records = [
        scored_record(by_answer(attempt), score) | record
        for attempt, score, record in zip(
            rollout.attempts, itertools.chain(*scores), evaluation.records(), strict=True
        )
    ]
    return results["verifier"], curve, records
