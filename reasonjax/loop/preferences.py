"""Where rankings come from: the data's own preferences, or right samples over wrong ones."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import jax
import numpy as np

from reasonjax.config import require_at_least
from reasonjax.data.preferences import SHAPES, Scored, has_preferences, scored_responses
from reasonjax.data.problem import Problem
from reasonjax.errors import NothingToLearn, UserError
from reasonjax.loop import display
from reasonjax.loop.held_out import unseen_problems
from reasonjax.loop.run import Run
from reasonjax.loop.searching import SearchingSettings, searched
from reasonjax.loop.settings import WarmStartSettings
from reasonjax.model import Model
from reasonjax.rollouts import Rollout, sample
from reasonjax.sampler import encode_prompts
from reasonjax.scorers import Attempt
from reasonjax.tasks.task import Task, require_answers
from reasonjax.verifiers.rankings import Ranking, right_over_wrong


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(WarmStartSettings, SearchingSettings):
    batch_size: int = 16
    """Pairs or lists in each step."""
    problems: int = 1024
    """Where the model's own samples are ranked: how many problems it attempts."""
    samples: int = 4
    """Its attempts at each."""
    temperature: float = 1.0
    """For those attempts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, batch_size=1, problems=1, samples=2, temperature=0.01)


def is_ranked(problems: Sequence[Problem]) -> bool:
    """Whether they bring preferences, or else answers to judge samples by. Checks every one."""
    if any(has_preferences(problem.columns) for problem in problems):
        for problem in problems:
            scored_responses(problem)
        return True
    require_answers(problems, f"Give {SHAPES}; or set --answer-column, to rank samples.")
    return False


def with_best_responses(task: Task) -> Task:
    """Each problem's best response as its solution, for a model that must first imitate."""
    train = [
        dataclasses.replace(problem, solution=max(scored, key=scored.__getitem__))
        for problem in task.train
        if (scored := scored_responses(problem))
    ]
    return dataclasses.replace(task, train=train)


def attempt_problems(
    model: Model, task: Task, problems: Sequence[Problem], settings: PreferenceSettings
) -> Rollout:
    """Samples for up to --problems of them: those that SFT picks, given that number and seed."""
    if model.role != "policy":
        raise UserError(f"{model.name} is a verifier, and cannot sample. Give --model a policy.")
    chosen = Random(settings.seed).sample(problems, min(settings.problems, len(problems)))
    if settings.search:
        display.say(f"Searching each of {len(chosen):,} problems by {settings.search}.")
        prompts = encode_prompts(model, chosen, 0)
        return Rollout(
            prompts,
            [
                _both_kinds(group, settings.samples)
                for group in searched(model, task, chosen, settings)
            ],
        )
    display.say(f"Sampling {settings.samples} attempts at each of {len(chosen):,} problems.")
    sampling, key = settings.sampling(settings.temperature), jax.random.key(settings.seed)
    return sample(model, task, chosen, sampling, samples=settings.samples, key=key)


def _both_kinds(group: list[Attempt], count: int) -> list[Attempt]:
    """The best scored, right and wrong in turn, and again if there are too few."""
    kinds = ([one for one in group if one.correct == kind] for kind in (True, False))
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*kinds)))
    return list(itertools.islice(itertools.cycle(in_turn), count))


def training_rankings(
    run: Run, model: Model, task: Task, settings: PreferenceSettings
) -> list[Ranking]:
    if has_preferences(task.train[0].columns):
        if rankings := _given(model, task.train):
            return rankings
        raise UserError(f"{task.name} has no ranking left to train on.")

    def produce() -> list[dict[str, object]]:
        rollout = attempt_problems(model, task, task.train, settings)
        if rankings := right_over_wrong(rollout):
            return list(map(vars, rankings))
        raise NothingToLearn(
            f"No problem got both a right and a wrong sample: {rollout.correct.mean():.0%} were "
            "right. Raise --samples, or choose problems that the model sometimes solves."
        )

    return [Ranking(**record) for record in run.keep("rankings", produce)]


def held_out_rankings(
    run: Run, model: Model, task: Task, settings: PreferenceSettings
) -> list[Ranking]:
    if not settings.eval_size or not task.held_out:
        return []
    problems = unseen_problems(task, settings)
    if has_preferences(problems[0].columns):
        return _given(model, problems)

    def produce() -> list[dict[str, object]]:
        every = dataclasses.replace(settings, problems=len(problems))
        return list(map(vars, right_over_wrong(attempt_problems(model, task, problems, every))))

    return [Ranking(**record) for record in run.keep("held-out-rankings", produce)]


def _given(model: Model, problems: Sequence[Problem]) -> list[Ranking]:
    rankings: list[Ranking] = []
    dropped: dict[str, list[Problem]] = {}
    for problem in problems:
        scored = scored_responses(problem)
        if len(set(scored.values())) < 2:
            dropped.setdefault("prefer no response to another", []).append(problem)
        elif ranking := _encode(model, problem, scored):
            rankings.append(ranking)
        else:
            reason = f"exceed the model's context of {model.params.spec.context} tokens"
            dropped.setdefault(reason, []).append(problem)
    for reason, some in dropped.items():
        display.say(
            f"Dropped {len(some):,} of {len(problems):,} records that {reason}; "
            f"the first is {some[0].origin}."
        )
    return rankings


def _encode(model: Model, problem: Problem, scored: Scored) -> Ranking | None:
    """None if it is too long. Cut short, a response might lose what it was ranked for."""
    try:
        prompt = np.array(model.tokenizer.prompt(problem.prompt), np.int32)
    except UserError as error:
        raise UserError(f"{problem.origin}: {error}") from error
    responses = [np.array(model.tokenizer.response(text), np.int32) for text in scored]
    fits = len(prompt) + max(map(len, responses)) <= model.params.spec.context
    return Ranking(prompt, responses, list(scored.values())) if fits else None
