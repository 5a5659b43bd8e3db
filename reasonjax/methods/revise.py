"""Teach a model to follow wrong attempts with a right one (Snell et al. 2024).

Right and wrong samples are paired afterwards. The last wrong one is the nearest to the right one,
so that the model learns to edit, and only the right one carries loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import jax
from rapidfuzz.distance import Levenshtein

from reasonjax.config import require_at_least
from reasonjax.data.problem import Problem
from reasonjax.data.stream import stream
from reasonjax.errors import NothingToLearn
from reasonjax.loop import Experience, Method, Run, Step, WarmStartSettings, display
from reasonjax.loop.likelihood import imitate, likelihood_loss
from reasonjax.model import Model
from reasonjax.rollouts import sample
from reasonjax.scorers import Attempt
from reasonjax.search.revise import MOST_SEEN, revision_prompt
from reasonjax.tasks.task import Task, require_answers

type Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReviseSettings(WarmStartSettings):
    data: str = "chain"
    steps: int = 400
    warmup_steps: int = 10
    checkpoint_every: int = 200
    sft_steps: int = 2000
    sft_accuracy: float | None = 0.5

    problems: int = 2000
    """Training problems to sample attempts at."""
    samples: int = 8
    """Attempts at each. The paper draws 64."""
    temperature: float = 1.0
    """Of those attempts, and of the revisions that are evaluated."""
    batch_size: int = 16
    """Sequences of attempts in each step."""
    revisions: int = 8
    """At the end, one chain of so many attempts is set against as many independent ones."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, problems=1, samples=2, temperature=0.01, batch_size=1, revisions=2)


def revise(run: Run, model: Model, task: Task, settings: ReviseSettings) -> Method:
    """`model` makes the attempts, and learns from them."""
    require_answers(task.train, "Attempts are sorted by it. Set --answer-column.")
    records = run.keep("revisions", lambda: _sequences(model, task, settings))
    records_at = stream(records, batch_size=settings.batch_size, seed=settings.seed)

    def pair(record: Record) -> tuple[list[int], list[int]]:
        problem, right = Problem(record["prompt"]), record["right_ids"]
        prompt = model.tokenizer.prompt(problem.prompt)
        return revision_prompt(model, problem, prompt, record["wrong_ids"], len(right)), right

    def collect(step: Step) -> Experience:
        return Experience([imitate(list(map(pair, records_at(step.number))))])

    return Method(collect, likelihood_loss, notes=(f"Training on {len(records):,} sequences.",))


def _sequences(model: Model, task: Task, settings: ReviseSettings) -> list[Record]:
    random = Random(settings.seed)
    problems = random.sample(task.train, min(settings.problems, len(task.train)))
    display.say(f"Sampling {settings.samples} attempts at each of {len(problems):,} problems.")
    sampling, key = settings.sampling(settings.temperature), jax.random.key(settings.seed)
    rollout = sample(model, task, problems, sampling, samples=settings.samples, key=key)
    if records := [one for group in rollout.groups for one in wrong_then_right(group, random)]:
        return records
    raise NothingToLearn("No attempt was right. Raise --samples, or choose easier problems.")


def wrong_then_right(group: Sequence[Attempt], random: Random) -> list[Record]:
    """For each right attempt, from none to four wrong ones to come before it."""
    wrong, records = [one.completion for one in group if not one.correct], []
    for right in (one.completion for one in group if one.correct):
        count = min(random.randint(0, MOST_SEEN), len(wrong))
        ranked = sorted(wrong, key=lambda one: Levenshtein.distance(one.text, right.text))
        before = [*random.sample(ranked[1:], count - 1), ranked[0]] if count else []
        texts = {"wrong": [one.text for one in before], "right": right.text}
        ids = {
            "wrong_ids": [one.tokens.tolist() for one in before],
            "right_ids": right.tokens.tolist(),
        }
        records.append({"prompt": group[0].problem.prompt} | texts | ids)
    return records
