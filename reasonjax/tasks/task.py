"""A task is problems to train on, problems held out, and a way to check a response."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from reasonjax.actions.toolbox import Episode
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError


@dataclass(frozen=True)
class Verdict:
    category: str  # "correct", or the kind of failure
    answer: str | None = None  # what the response answered, normalised; None if unreadable

    @property
    def correct(self) -> bool:
        return self.category == "correct"


type Checker = Callable[[Sequence[Problem], Sequence[str]], list[Verdict]]

# A category for each step of a response, which may be unfinished, through the first wrong one.
type StepChecker = Callable[[Problem, str], list[str]]


@dataclass(frozen=True)
class Task:
    name: str
    train: Sequence[Problem]
    held_out: Sequence[Problem]  # shuffled, so that any prefix is a fair sample
    check: Checker
    max_tokens: int = 256  # the default limit on a response
    controls: dict[str, str] = field(default_factory=dict)  # fixed responses to compare with
    notes: tuple[str, ...] = ()  # what the user should know, such as overlap that was found
    check_steps: StepChecker | None = None  # where a program can judge steps exactly
    # If `check` asks only for a last line of this, a space and the answer, a device can do it.
    answer_marker: str | None = None
    episode: Callable[[Problem], Episode] | None = None  # a fresh one, where the model may act

    def digest(self) -> str:
        """Of the training problems, as a run's config.toml records it."""
        digest = hashlib.sha256()
        for one in self.train:
            parts = [one.prompt, one.answer, one.solution, one.columns]
            digest.update(json.dumps(parts, sort_keys=True).encode())
        return digest.hexdigest()[:16]


def require_answers(problems: Sequence[Problem], remedy: str) -> None:
    for problem in problems:
        if problem.answer is None:
            raise UserError(f"{problem.origin} has no answer. {remedy}")
