"""A model's attempts at problems: sampled in groups, and judged where the answer is known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from reasonjax.data.problem import Problem
from reasonjax.evaluation.judge import judge
from reasonjax.model import Model
from reasonjax.replies import respond
from reasonjax.sampler import Completion, Sampling, encode_prompts
from reasonjax.scorers import Attempt, Score, Scorer
from reasonjax.tasks.task import Task


@dataclass(frozen=True)
class Rollout:
    """The same on every host."""

    prompts: list[list[int]]
    groups: list[list[Attempt]]  # equally many for each prompt

    @property
    def attempts(self) -> list[Attempt]:
        return [attempt for group in self.groups for attempt in group]

    @property
    def completions(self) -> list[list[Completion]]:
        return [[attempt.completion for attempt in group] for group in self.groups]

    @property
    def correct(self) -> np.ndarray:
        """`[prompts, group]`."""
        return np.array([[attempt.correct for attempt in group] for group in self.groups])

    def score(self, scorer: Scorer) -> list[list[Score]]:
        scores = iter(scorer(self.attempts))
        return [[next(scores) for _ in group] for group in self.groups]

    def metrics(self) -> dict[str, float]:
        attempts = self.attempts
        lengths = [attempt.completion.sampled for attempt in attempts]
        means: dict[str, Any] = {
            "accuracy": [attempt.correct for attempt in attempts if attempt.verdict],
            "truncated": [attempt.completion.stop_reason == "length" for attempt in attempts],
            "length": lengths,
        }
        metrics = {name: float(np.mean(values)) for name, values in means.items() if values}
        return metrics | {"length_max": max(lengths), "sampled_tokens": sum(lengths)}

    def records(self) -> list[dict[str, Any]]:
        """A line of samples.jsonl for each attempt."""
        return [attempt.record() for attempt in self.attempts]


def sample(
    model: Model,
    task: Task,
    problems: Sequence[Problem],
    sampling: Sampling,
    *,
    samples: int,
    key: jax.Array,
    prompts: list[list[int]] | None = None,
) -> Rollout:
    """`prompts` replace the problems' own, to add a hint or worked examples."""
    prompts = prompts or encode_prompts(model, problems, sampling.room)
    groups = respond(model, task, problems, prompts, sampling, samples=samples, key=key)
    return judged(task, problems, prompts, groups)


def judged(
    task: Task,
    problems: Sequence[Problem],
    prompts: list[list[int]],
    groups: list[list[Completion]],
) -> Rollout:
    known = [at for at, problem in enumerate(problems) if problem.answer is not None]
    found = judge(task, [problems[at] for at in known], [groups[at] for at in known])
    verdicts = dict(zip(known, found, strict=True))
    attempts = [
        [
            Attempt(problem, completion, verdicts[at][member] if at in verdicts else None)
            for member, completion in enumerate(groups[at])
        ]
        for at, problem in enumerate(problems)
    ]
    return Rollout(prompts, attempts)
