"""Dialogues as a task, which is judged by the services' final state."""

from collections.abc import Sequence
from functools import partial
from random import Random

from reasonjax.actions.settings import ActionSettings
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.tasks.dialogues.format import episode, to_problem
from reasonjax.tasks.dialogues.writer import KINDS, Job, draw_job, is_held_out, write_dialogue
from reasonjax.tasks.generate import each, generate
from reasonjax.tasks.task import Task, Verdict

type Case = tuple[str, Job]


def dialogues(size: int = 5000, calls: str = "action") -> Task:
    """The kind of scenario is the stratum. A held-out thing and amount are in no training job.

    `calls=json` writes the same dialogues with JSON function calls.
    """
    if calls not in ("action", "json"):
        raise UserError(f"dialogues's calls is {calls!r}; it must be action or json.")

    def render(case: Case, origin: str) -> Problem:
        style = "json" if calls == "json" else "action"
        return to_problem(write_dialogue(*case, Random(origin), style), origin)  # type: ignore[arg-type]

    train, held_out = generate(
        "dialogues",
        strata=KINDS,
        draw=lambda random, kind: (kind, draw_job(random)),
        is_held_out=lambda case: is_held_out(case[1]),
        render=render,
        size=size,
    )
    return dialogue_task("dialogues", train, held_out, 90)


def dialogue_task(
    name: str, train: Sequence[Problem], held_out: Sequence[Problem], max_tokens: int = 256
) -> Task:
    start = partial(episode, limits=ActionSettings())
    return Task(name, train, held_out, each(_check), max_tokens, episode=start)


def _check(problem: Problem, state: str) -> Verdict:
    return Verdict("correct" if state == problem.answer else "wrong_state", state)
