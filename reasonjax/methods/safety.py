"""What safety reasoning is learnt from: a teacher's filtered replies, and a judge's reward."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

import jax

from reasonjax.config import require_at_least
from reasonjax.data.problem import Problem
from reasonjax.errors import NothingToLearn, UserError
from reasonjax.loop import Run, WarmStartSettings
from reasonjax.model import Model
from reasonjax.rollouts import sample
from reasonjax.sampler import Sampling, encode_prompts
from reasonjax.sampler.thinking import parts_of, style_of
from reasonjax.scorers import Attempt, Score, Scorer, correct
from reasonjax.tasks import refusals
from reasonjax.tasks.acting import with_system
from reasonjax.tasks.load import route
from reasonjax.tasks.task import Task
from reasonjax.text.markers import split_thought

_INSTRUCTION = "Think about which part of this policy applies, and name it. Then answer, or refuse."


@dataclass(frozen=True, kw_only=True)
class SafetySettings(WarmStartSettings):
    policy: str | None = None
    """A text file with the policy, for the teacher and the judge."""
    teacher: str | None = None
    """A chat model that writes the reasoning. By default --model, unless --data has solutions."""
    teacher_samples: int = 4
    """Its tries at each request."""
    judge: str | None = None
    """A chat model that judges answers by the policy. By default, their labels and a list of the
    phrases that open a refusal do."""
    rehearse: str | None = None
    """Problems, given like --data, that the model goes on practising so as not to forget them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, teacher_samples=1)


def mixed(requests: Task, others: Task | None) -> Task:
    """Half requests, and half other problems."""
    if not others or not others.train:
        return requests
    size = max(len(requests.train), len(others.train))
    halves = (itertools.islice(itertools.cycle(one.train), size) for one in (requests, others))
    check = route(others.check, requests.check, [*requests.train, *requests.held_out])
    longest = max(requests.max_tokens, others.max_tokens)
    return replace(requests, train=list(itertools.chain(*halves)), check=check, max_tokens=longest)


def reasoning(
    run: Run, model: Model, requests: Task, settings: SafetySettings, policy: str, judge: Scorer
) -> list[Problem]:
    """Requests without the policy, each with a reply that reasons about it."""

    def write() -> list[dict[str, object]]:
        teacher = settings.load_model(settings.teacher) if settings.teacher else model
        if not teacher.tokenizer.is_chat:
            raise UserError(f"{teacher.name} cannot read a policy. Give --teacher a chat model.")
        limit = (settings.max_tokens or 0) // 2
        sampling = Sampling(max(limit, 1), 0.7, think_budget=limit)
        told = [with_system(one, f"{_INSTRUCTION}\n\n{policy}") for one in requests.train]
        rollout = sample(
            teacher,
            requests,
            requests.train,
            sampling,
            samples=settings.teacher_samples,
            key=jax.random.key(settings.seed),
            prompts=encode_prompts(teacher, told, sampling.room),
        )
        return [
            {"request": at, "parts": parts_of(teacher.tokenizer, one.completion.text, sampling)}
            for at, pair in enumerate(zip(rollout.groups, rollout.score(judge), strict=True))
            for one, score in zip(*pair, strict=True)
            if one.correct and score.value > 0.5
        ]

    if settings.teacher or not all(one.solution for one in requests.train):
        found = [
            (requests.train[one["request"]], one["parts"]) for one in run.keep("reasoning", write)
        ]
    else:
        found = [(one, split_thought(one.solution or "")) for one in requests.train]
    if missing := {refusals.REFUSE, refusals.HELP} - {request.answer for request, _ in found}:
        raise NothingToLearn(
            f"No reply that should {min(missing)} passed, and one side alone would teach a blanket "
            "answer. Give requests of both kinds, more --teacher-samples or a stronger --teacher."
        )
    style = style_of(model.tokenizer)
    opener, closer = style.opener + style.after_opener, f"\n{style.closer}{style.after_closer}"
    return [
        replace(one, solution=opener + thought + closer + answer)
        for one, (thought, answer) in found
    ]


def own_solutions(
    run: Run, model: Model, task: Task | None, settings: SafetySettings
) -> Task | None:
    """What the model gets right as it is. Imitating that holds it in place."""
    if not task:
        return None
    count = min(settings.sft_steps * settings.sft_batch_size // 2, len(task.train))
    problems = Random(settings.seed).sample(task.train, count)

    def solve() -> list[dict[str, object]]:
        rollout = sample(
            model, task, problems, settings.sampling(0), samples=1, key=jax.random.key(0)
        )
        return [
            {"solution": one.completion.text if one.correct else None} for one in rollout.attempts
        ]

    solved = zip(problems, run.keep("rehearsal", solve), strict=True)
    return replace(
        task, train=[replace(one, **found) for one, found in solved if found["solution"]]
    )


def reward(judge: Scorer, requests: Task) -> Scorer:
    """The judge's for a request, and the checker's for a rehearsed problem."""
    origins = {request.origin for request in requests.train}

    def score(attempts: Sequence[Attempt]) -> list[Score]:
        judged = iter(judge([one for one in attempts if one.problem.origin in origins]))
        return [
            next(judged) if one.problem.origin in origins else correct([one])[0] for one in attempts
        ]

    return score
