"""The value of a solution's steps: how often rollouts that go on from each reach the answer.

Q_i is the success rate from the first i steps, and Q_0 that from the bare question. It measures
whether a model can recover, not whether a step is true, so a wrong step may have a high value.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.judge import judge
from reasonjax.model import Model
from reasonjax.sampler import Completion, Sampling, generate
from reasonjax.sampler.stops import cut
from reasonjax.scorers import Attempt
from reasonjax.tasks.task import Task
from reasonjax.text.steps import encode_steps, step_ends
from reasonjax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Solution:
    problem: Problem
    tokens: list[int]
    ends: list[int]  # how many tokens reach through each step
    correct: bool

    @classmethod
    def sampled(cls, tokenizer: Tokenizer, attempt: Attempt) -> Self:
        tokens, text = attempt.completion.tokens.tolist(), attempt.completion.text
        return cls(attempt.problem, tokens, step_ends(tokenizer, tokens, text), attempt.correct)

    @classmethod
    def written(
        cls, tokenizer: Tokenizer, problem: Problem, steps: Sequence[str], correct: bool
    ) -> Self:
        return cls(problem, *encode_steps(tokenizer, steps), correct)


@dataclass(frozen=True)
class _Start:
    """Where rollouts begin. Solutions of one problem that begin alike have equal starts."""

    prompt: tuple[int, ...]
    prefix: tuple[int, ...]
    answer: str | None
    problem: Problem = dataclasses.field(compare=False)


def step_values(
    model: Model,
    task: Task,
    solutions: Sequence[Solution],
    sampling: Sampling,
    *,
    rollouts: int,
    key: jax.Array,
) -> list[np.ndarray]:
    """Q_0 to Q_n for each solution of n steps. Q_n is the solution's own verdict.

    All prefixes are sampled together, and each distinct one once. A rollout may add up to
    `sampling.max_tokens`, or fewer where the model's context would not hold them. It goes on
    with a thought that is already open, so any thinking budget only adds to that limit.
    """
    if task.episode:
        raise UserError(
            "Rollouts from a step run no actions. Use an ORM, or leave the actions out."
        )
    limit = sampling.max_tokens + (sampling.thought_limit or 0)
    sampling = dataclasses.replace(sampling, max_tokens=limit, think_budget=None, think_minimum=0)
    paths = [_starts(model.tokenizer, solution) for solution in solutions]
    by_limit: dict[int, list[_Start]] = {}
    for start in dict.fromkeys(start for path in paths for start in path):
        by_limit.setdefault(_limit(model, start, sampling.max_tokens), []).append(start)
    value = dict.fromkeys(by_limit.pop(0, []), 0.0)
    for limit, starts in by_limit.items():
        limited = dataclasses.replace(sampling, max_tokens=limit)
        rates = _success(model, task, starts, limited, rollouts, jax.random.fold_in(key, limit))
        value.update(zip(starts, rates, strict=True))
    return [
        np.array([*(value[start] for start in path), float(solution.correct)])
        for solution, path in zip(solutions, paths, strict=True)
    ]


def _starts(tokenizer: Tokenizer, solution: Solution) -> list[_Start]:
    problem, prompt = solution.problem, tuple(tokenizer.prompt(solution.problem.prompt))
    prefixes = (tuple(solution.tokens[:end]) for end in [0, *solution.ends[:-1]])
    return [_Start(prompt, prefix, problem.answer, problem) for prefix in prefixes]


def _limit(model: Model, start: _Start, max_tokens: int) -> int:
    """Each limit is a program to compile, so a lowered one is a power of two."""
    room = max(model.params.spec.context - len(start.prompt) - len(start.prefix), 0)
    return max_tokens if max_tokens <= room else (1 << room.bit_length()) // 2


def _success(
    model: Model,
    task: Task,
    starts: list[_Start],
    sampling: Sampling,
    rollouts: int,
    key: jax.Array,
) -> list[float]:
    def whole(start: _Start, rest: Completion) -> Completion:
        text = model.tokenizer.decode([*start.prefix, *rest.tokens.tolist()])
        return dataclasses.replace(rest, text=cut(text, sampling.stop))

    prompts = [start.prompt + start.prefix for start in starts]
    rests = generate(model, prompts, sampling, samples=rollouts, key=key)
    groups = [[whole(at, rest) for rest in group] for at, group in zip(starts, rests, strict=True)]
    verdicts = judge(task, [start.problem for start in starts], groups)
    return [sum(verdict.correct for verdict in group) / rollouts for group in verdicts]
