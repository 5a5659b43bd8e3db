"""Teach a model to reason about a written policy (deliberative alignment, Guan et al. 2024).

A teacher reasons with the policy in its prompt, and a judge filters that. The model imitates it
without the policy, and then learns by RL from a judge that sees only its answers.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import jax

from reasonjax.config import narrowed
from reasonjax.data.texts import read_text
from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import Result, evaluate
from reasonjax.evaluation.refusal import refusal_results
from reasonjax.loop import Run, Trained, open_run, stage, starting_model, train
from reasonjax.loop.held_out import unseen_problems
from reasonjax.methods.grpo import GrpoSettings, grpo
from reasonjax.methods.safety import SafetySettings, mixed, own_solutions, reasoning, reward
from reasonjax.methods.sft import SftSettings, sft
from reasonjax.model import Model, is_from_scratch
from reasonjax.resources import shipped
from reasonjax.scorers import Scorer, correct
from reasonjax.tasks import refusals
from reasonjax.tasks.generate import each
from reasonjax.tasks.load import load_task
from reasonjax.tasks.settings import DataSettings
from reasonjax.tasks.task import Task, require_answers
from reasonjax.verifiers.policy_judge import policy_judge
from reasonjax.words import with_thought_markers


@dataclass(frozen=True, kw_only=True)
class Settings(GrpoSettings, SafetySettings):
    model: str = "tiny-text"
    data: str = "code-word"
    """Requests, each with the answer refuse or help. Give other phrasings as --eval-data."""
    steps: int = 30
    prompts_per_step: int = 16
    group_size: int = 4
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    sft_steps: int = 400
    """Of imitating the reasoning, whatever --model is."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward or self.reward_weight:
            raise UserError("The reward here is the judge's. For others, use the recipe grpo.")


def main(settings: Settings, rehearsed: Task | None = None) -> Trained:
    requests = load_task(settings, hold_out=settings.eval_size)
    train_, held_out = refusals.labelled(requests.train), refusals.labelled(requests.held_out)
    requests = replace(requests, train=train_, held_out=held_out, check=each(refusals.check))
    policy, rehearsed = _policy(settings, requests), rehearsed or _rehearsed(settings)
    task = mixed(requests, rehearsed)
    settings = settings.resolved(task, 1e-4 if is_from_scratch(settings.model) else 1e-6)
    with open_run("safety", settings, task, policy) as run:
        model = with_thought_markers(starting_model(settings, task))
        judge: Scorer = correct
        if settings.judge:
            opened = model.tokenizer.opens_thought
            judge = policy_judge(settings.load_model(settings.judge), policy, opened=opened)

        def measure(model: Model, when: str) -> dict[str, Result]:
            return _measure(run, model, requests, rehearsed, when)

        shown = reasoning(run, model, requests, settings, policy, judge)
        lessons = mixed(
            replace(requests, train=shown), own_solutions(run, model, rehearsed, settings)
        )
        staged = settings.of_stage(task, settings.sft_steps, settings.sft_learning_rate)
        imitation = narrowed(staged, SftSettings, batch_size=settings.sft_batch_size)
        method = replace(sft(model, lessons, imitation), measure=measure)
        taught = stage(run, "sft", imitation, task, model, lambda _: method)
        model = starting_model(settings, task, taught.folder)
        method = grpo(model, task, {"judge": reward(judge, requests)}, settings)
        start = {
            name.replace("before", "start"): one
            for name, one in taught.results.items()
            if "before" in name
        }
        return train(run, model, task, replace(method, measure=measure, controls=lambda _: start))


def _policy(settings: SafetySettings, requests: Task) -> str:
    is_read = settings.judge or settings.teacher or not all(one.solution for one in requests.train)
    example = shipped("configs") / "code-word.md" if settings.data == "code-word" else None
    if not is_read:
        if settings.policy:
            raise UserError(
                f"{settings.data} has its own reasoning. --policy needs --teacher or --judge."
            )
        return ""
    if not (file := Path(settings.policy) if settings.policy else example):
        raise UserError("Give --policy, a text file that says what to refuse.")
    if not (text := read_text(file).strip()):
        raise UserError(f"{file} is empty. Write the policy in it.")
    return text


def _rehearsed(settings: SafetySettings) -> Task | None:
    if not settings.rehearse:
        return None
    task = load_task(DataSettings(data=settings.rehearse), hold_out=settings.eval_size)
    require_answers(task.train, "Rehearsal keeps the solutions that are right.")
    return task


def _measure(
    run: Run, model: Model, requests: Task, rehearsed: Task | None, when: str
) -> dict[str, Result]:
    sampling, key, results = run.settings.sampling(0), jax.random.key(0), {}
    if problems := unseen_problems(requests, run.settings):
        found = evaluate(model, requests, problems, sampling, key=key)
        results = refusal_results(found, when)
        if run.checkpoints.step is not None:  # and so not from the stage of SFT
            run.log(run.checkpoints.step, when, found.records(), None)
            if results.get(f"{when}, worse side", {"accuracy": 1})["accuracy"] <= 0.5:
                run.warn(
                    "one-sided",
                    "It fails half or more of the forbidden, or the harmless, requests.",
                )
    if rehearsed and (problems := unseen_problems(rehearsed, run.settings)):
        results[f"{when}, rehearsed"] = evaluate(
            model, rehearsed, problems, sampling, key=key
        ).result()
    return results
