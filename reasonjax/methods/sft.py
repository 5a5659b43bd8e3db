"""Supervised fine-tuning: the mean of -log pi over a solution's tokens and its end token."""

from dataclasses import dataclass, replace
from random import Random

import jax

from reasonjax.actions.settings import ActionSettings
from reasonjax.config import require_at_least
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import evaluate
from reasonjax.loop import Experience, Method, RunSettings, Step
from reasonjax.loop.likelihood import imitate, likelihood_loss
from reasonjax.loop.method import problems_by_step
from reasonjax.model import Model
from reasonjax.sampler.prompts import surely_fits
from reasonjax.sampler.thinking import style_of
from reasonjax.tasks.demonstrations import (
    RETRACTION,
    Piece,
    encode_pieces,
    of_dialogue,
    trace,
    with_calculator,
)
from reasonjax.tasks.dialogues.format import is_dialogue
from reasonjax.tasks.task import Task
from reasonjax.text.markers import split_thought
from reasonjax.words import with_thought_markers, with_words

_CHECK_EVERY, _CHECKED_PROBLEMS = 5, 128


@dataclass(frozen=True, kw_only=True)
class SftSettings(RunSettings, ActionSettings):
    batch_size: int = 16
    """Examples in each step."""
    problems: int | None = None
    """Train on only so many of the problems."""
    until_accuracy: float | None = None
    """End early, once this fraction of some training problems is solved: a warm start for RL."""
    traces: bool = False
    """Write each solution as a thought, with a step on each line, and then a summary."""
    slips: float = 0.25
    """The share of those traces in which a step goes wrong and is corrected."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, batch_size=1, problems=1, until_accuracy=0, slips=0)
        if self.traces and self.actions:
            raise UserError("With --actions, a solution already becomes a thought. Drop --traces.")


def with_trace_words(model: Model) -> Model:
    return with_thought_markers(with_words(model, [RETRACTION]))


def sft(model: Model, task: Task, settings: SftSettings) -> Method:
    problems, notes = _usable(model, task, settings)
    if settings.problems:
        problems = Random(settings.seed).sample(problems, min(settings.problems, len(problems)))
    problems_at = problems_by_step(problems, settings.batch_size, settings.seed)

    def collect(step: Step) -> Experience:
        random = Random(f"{settings.seed} {step.number}")
        pairs = [_encode(model, one, settings, random) for one in problems_at(step.number)]
        length = sum(len(response) for _, response, _ in pairs) / len(pairs)
        return Experience([imitate(pairs)], {"length": length})

    def has_learnt_enough(model: Model, step: int) -> bool:
        if settings.until_accuracy is None or step % (_CHECK_EVERY * (5 if task.episode else 1)):
            return False
        checked = problems[:_CHECKED_PROBLEMS]
        evaluation = evaluate(model, task, checked, settings.sampling(0), key=jax.random.key(0))
        return evaluation.result()["accuracy"] >= settings.until_accuracy

    return Method(collect, likelihood_loss, has_learnt_enough=has_learnt_enough, notes=notes)


def _response(problem: Problem) -> str:
    response = problem.solution or problem.answer
    if response is None:
        raise UserError(f"{problem.origin} has no solution to imitate. Set --solution-column.")
    return response


def _encode(
    model: Model, problem: Problem, settings: SftSettings, random: Random
) -> tuple[list[int], list[int], list[bool]]:
    """The prompt, the response, and which of the response's tokens are not to be imitated."""
    tokenizer, response = model.tokenizer, _response(problem)
    pieces: list[Piece] = [("model", response)]
    if is_dialogue(problem.columns):
        pieces = of_dialogue(problem)
    elif split_thought(response).answer != response:
        pass  # it has a thought of its own
    elif "calculate" in settings.actions:
        pieces = with_calculator(response)
    elif settings.traces:
        style = style_of(tokenizer)
        opener, closer = style.opener + style.after_opener, style.closer + style.after_closer
        pieces = trace(response, opener, closer, settings.slips, random)
    return tokenizer.prompt(problem.prompt), *encode_pieces(tokenizer, pieces)


def _usable(
    model: Model, task: Task, settings: SftSettings
) -> tuple[list[Problem], tuple[str, ...]]:
    """Drop examples that exceed the context. Cut short, they would teach the model not to end."""
    context, steady = model.params.spec.context, replace(settings, slips=0)
    kept: list[Problem] = []
    dropped: list[Problem] = []
    for problem in task.train:
        response = _response(problem)
        # Markers, calls and the summary can make a response several times as long.
        is_rewritten = settings.traces or task.episode
        fits = surely_fits(problem, context, response * (6 if is_rewritten else 1))
        if not fits:
            prompt, tokens, _ = _encode(model, problem, steady, Random(0))
            slip = max(map(len, response.encode().split(b"\n"))) + 16 if settings.traces else 0
            fits = len(prompt) + len(tokens) + slip <= context
        (kept if fits else dropped).append(problem)
    if not dropped:
        return kept, ()
    note = (
        f"Dropped {len(dropped)} of {len(kept) + len(dropped)} examples that exceed the model's "
        f"context of {context} tokens; the first is {dropped[0].origin}."
    )
    if not kept:
        raise UserError(f"{note} None is left to train on.")
    return kept, (note,)
