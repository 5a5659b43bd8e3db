"""The one protocol of rule checkers, reward functions, reward heads and generative judges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reasonjax.data.problem import Problem
from reasonjax.sampler import Completion
from reasonjax.tasks.task import Verdict


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    completion: Completion
    verdict: Verdict | None  # None where the problem has no answer

    @property
    def correct(self) -> bool:
        return bool(self.verdict and self.verdict.correct)

    def record(self) -> dict[str, Any]:
        """Its line of samples.jsonl."""
        thought = self.completion.thought_tokens
        return {
            "prompt": self.problem.question,
            "completion": self.completion.text,
            "answer": self.problem.answer,
            "stop_reason": self.completion.stop_reason,
            "tokens": self.completion.sampled,
            "category": self.verdict.category if self.verdict else "ungraded",
        } | ({} if thought is None else {"thought_tokens": thought})


@dataclass(frozen=True)
class Score:
    value: float
    steps: tuple[float, ...] = ()  # if it judges steps: one for each of `split_steps(text)`
    segments: tuple[float, ...] = ()  # if it judges those: one for each in `Completion.turns`
    unparseable: bool = False  # a verdict in words could not be read, and so earned nothing
    critique: str = ""  # the reasons, from a verifier that gives them in words


# Every host passes, and gets, the whole list.
type Scorer = Callable[[Sequence[Attempt]], list[Score]]


def correct(attempts: Sequence[Attempt]) -> list[Score]:
    """1 where the task's checker accepts the completion, else 0."""
    return [Score(float(attempt.correct)) for attempt in attempts]
