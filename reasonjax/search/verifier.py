"""Any scorer as a search's verifier, with a count of what it reads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.model import Model, require_policy, require_verifier
from reasonjax.rewards.functions import load_function
from reasonjax.sampler.prefixes import SEARCH_MEMORY_SHARE, PrefixCache
from reasonjax.scorers import Attempt, Score, Scorer
from reasonjax.tasks.task import Task
from reasonjax.text.markers import without_thought_markers
from reasonjax.text.steps import split_steps
from reasonjax.text.tokenizer import Tokenizer
from reasonjax.verifiers.heads import Reduction, score_solutions
from reasonjax.verifiers.labelling import by_answer
from reasonjax.verifiers.load import open_verifier, split_judge


@dataclass(frozen=True)
class Verifier:
    scorer: Scorer
    model: Model | None = None  # a program's work is not charged
    reduction: Reduction = "product"
    bare: Mapping[int, Problem] = field(default_factory=dict)

    def reading(self, bare: Mapping[int, Problem]) -> "Verifier":
        """In place of a problem with worked examples, by its `id`, it reads the bare one."""
        return replace(
            self, bare=bare, scorer=lambda attempts: self.scorer(_swapped(attempts, bare))
        )

    def cached(self) -> Scorer:
        """The same scores. A PRM or an ORM then reads only the steps that it has not yet read."""
        model = self.model
        if model is None or model.role not in ("orm", "prm"):
            return self.scorer
        cache = PrefixCache(model, SEARCH_MEMORY_SHARE)
        return lambda attempts: score_solutions(
            model, list(map(by_answer, _swapped(attempts, self.bare))), self.reduction, cache
        )

    def tokens(self, scored: Sequence[tuple[Attempt, Score]]) -> int:
        """What it computes for one problem: the prompt and each distinct beginning once."""
        if self.model is None or not scored:
            return 0
        tokenizer = self.model.tokenizer.lenient
        critiques = {one.completion.text: score.critique for one, score in scored}
        solutions = [tuple(split_steps(text)) for text in critiques]
        beginnings = {steps[: at + 1] for steps in solutions for at in range(len(steps))}
        texts = [*(f"{steps[-1]}\n" for steps in beginnings), *filter(None, critiques.values())]
        prompt = tokenizer.prompt(_swapped([scored[0][0]], self.bare)[0].problem.prompt)
        return len(prompt) + sum(_length(tokenizer, text) for text in texts)


def _swapped(attempts: Sequence[Attempt], bare: Mapping[int, Problem]) -> Sequence[Attempt]:
    return [replace(one, problem=bare[id(one.problem)]) for one in attempts] if bare else attempts


@functools.lru_cache(maxsize=2**16)
def _length(tokenizer: Tokenizer, text: str) -> int:
    return len(tokenizer.more(text))


def check_verifier(name: str) -> None:
    """Refuse a mistake before any model loads."""
    if name != "checker" and not _is_function(name):
        judge, model = split_judge(name)
        (require_policy if judge else require_verifier)(model)


def load_verifier(
    name: str, task: Task, load: Callable[[str], Model], reduction: Reduction = "product"
) -> Verifier:
    """`name` is a trained verifier, judge:MODEL, FILE.py:NAME, or `checker`: the truth."""
    if name == "checker":
        return Verifier(perfect(task))
    if _is_function(name):
        return Verifier(load_function(*name.rsplit(":", 1)))
    model, scorer = open_verifier(name, load, reduction)
    return Verifier(_squashed(scorer) if model.role == "preference" else scorer, model, reduction)


def _is_function(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def perfect(task: Task) -> Scorer:
    """1 for a right answer, and for an unfinished solution with no wrong step."""

    def is_right(attempt: Attempt) -> bool:
        if attempt.verdict:
            return attempt.correct
        if not task.check_steps:
            raise UserError(f"{task.name} has no exact step checker. Give --verifier a PRM.")
        steps = task.check_steps(attempt.problem, without_thought_markers(attempt.completion.text))
        return all(step == "correct" for step in steps)

    return lambda attempts: [Score(float(is_right(one))) for one in attempts]


def _squashed(scorer: Scorer) -> Scorer:
    """Searches add scores up and count a failure as 0, so a reward goes through a sigmoid."""
    return lambda attempts: [
        replace(one, value=float(np.exp(-np.logaddexp(0, -one.value)))) for one in scorer(attempts)
    ]
