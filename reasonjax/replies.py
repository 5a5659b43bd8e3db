"""A model's replies to a task's problems, with the task's actions and later messages, if any."""

from collections.abc import Sequence

import jax

from reasonjax.data.problem import Problem
from reasonjax.model import Model
from reasonjax.sampler import Completion, Sampling, generate, scripts
from reasonjax.sampler.complete import check_lengths
from reasonjax.sampler.conversation import converse
from reasonjax.sampler.coroutines import run_coroutines
from reasonjax.tasks.task import Task


def respond(
    model: Model,
    task: Task,
    problems: Sequence[Problem],
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    *,
    samples: int,
    key: jax.Array,
) -> list[list[Completion]]:
    if task.episode is None:
        return generate(model, prompts, sampling, samples=samples, key=key)
    check_lengths(model, prompts, sampling)
    conversations = [
        converse(scripts.Reply(model, prompt), task.episode(problem), sampling)
        for problem, prompt in zip(problems, prompts, strict=True)
        for _ in range(samples)
    ]
    done = run_coroutines(model, conversations, key)
    return [done[first : first + samples] for first in range(0, len(done), samples)]
