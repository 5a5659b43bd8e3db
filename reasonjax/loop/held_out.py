"""A run's evaluations, before its first step and after its last."""

from collections.abc import Sequence
from typing import Any, Literal

import jax

from reasonjax.data.problem import Problem
from reasonjax.evaluation.evaluate import control_results, evaluate
from reasonjax.evaluation.seen import without_seen
from reasonjax.loop import display
from reasonjax.loop.method import Method
from reasonjax.loop.run import Run
from reasonjax.loop.settings import RunSettings
from reasonjax.model import Model
from reasonjax.tasks.task import Task


def conclude(
    run: Run, model: Model, task: Task | None, method: Method, before: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's results and examples. A run that had already finished is not evaluated again."""
    if (results := run.results()) is not None:
        return results, {}
    after = measure(run, model, task, method, "after")
    results = before["results"] | after["results"]
    if results:
        results |= method.controls(model)
    if results and task and not method.measure:
        results |= control_results(task, task.held_out[: run.settings.eval_size])
    run.finish(results)
    return results, before["examples"] | after["examples"]


def measure(
    run: Run, model: Model, task: Task | None, method: Method, when: Literal["before", "after"]
) -> dict[str, Any]:
    if run.settings.eval_size and method.measure:
        return {"results": method.measure(model, when), "examples": {}}
    return _accuracy(run, model, task, when) if task else {"results": {}, "examples": {}}


def unseen_problems(task: Task, settings: RunSettings) -> Sequence[Problem]:
    """Those that a run evaluates."""
    if settings.eval_size and settings.seen == "drop":
        task = without_seen(task, [settings.model])
    return task.held_out[: settings.eval_size]


def _accuracy(run: Run, model: Model, task: Task, when: str) -> dict[str, Any]:
    """The greedy result and, if asked for, a vote's; and the first problem's greedy answer."""
    settings, key = run.settings, jax.random.key(run.settings.seed)
    problems, votes = task.held_out[: settings.eval_size], settings.eval_samples
    if not problems or not all(problem.answer for problem in problems):
        if settings.eval_size and when == "before":
            display.say("Not evaluating: that needs held-out problems, each with an answer.")
        return {"results": {}, "examples": {}}
    display.say(f"Evaluating {len(problems)} held-out problems {when} training.")
    evaluations = {when: evaluate(model, task, problems, settings.sampling(0), key=key)}
    if votes > 1:
        voted = evaluate(model, task, problems, settings.sampling(1), samples=votes, key=key)
        evaluations[f"{when}, vote of {votes}"] = voted
    for name, evaluation in evaluations.items():
        run.log(run.checkpoints.step or 0, name, evaluation.records(), None)
    return {
        "results": {name: evaluation.result() for name, evaluation in evaluations.items()},
        "examples": {when: evaluations[when].records()[0]},
    }
