"""Qwen2.5-Math's cycle: sample, train a reward model, imitate its picks; repeat; then GRPO."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import jax

from reasonjax.config import require_at_least
from reasonjax.errors import UserError
from reasonjax.loop import Run, Trained, open_run, stage, starting_model, train
from reasonjax.loop.held_out import unseen_problems
from reasonjax.methods.reward_model import reward_model, with_reward_head
from reasonjax.methods.self_improve import best_solutions, imitation
from reasonjax.model import Model, is_from_scratch
from reasonjax.rollouts import Rollout, sample
from reasonjax.rounds import RoundSettings, attempt_round, grpo_against
from reasonjax.tasks.load import load_task
from reasonjax.tasks.task import Task
from reasonjax.verifiers import selection
from reasonjax.verifiers.load import load_scorer
from reasonjax.verifiers.rankings import Ranking, right_over_wrong
from reasonjax.warm_start import warm_start


@dataclass(frozen=True, kw_only=True)
class SelfImproveSettings(RoundSettings):
    steps: int = 100
    prompts_per_step: int = 8
    group_size: int = 8
    min_pass_rate: float = 2 / 8
    max_pass_rate: float = 5 / 8
    combine: Literal["sum", "normalised", "outrank"] = "outrank"
    kl: float = 0.001
    round_samples: int = 6

    rounds: int = 2
    """Of sampling, reward model and SFT, before GRPO."""
    keep: int = 1
    """The most solutions of each problem to imitate."""
    imitation_steps: int = 100
    """SFT updates in each round, each on --sft-batch-size solutions."""
    imitation_learning_rate: float | None = None
    """By default, 2e-3 if --model has no weights, and else 1e-5."""
    best_of: int = 8
    """At the end, the reward model picks among so many samples of each held-out problem."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, rounds=0, keep=1, round_samples=2, best_of=1)
        require_at_least(self, imitation_steps=1, imitation_learning_rate=0)


def main(settings: SelfImproveSettings) -> Trained:
    task = load_task(settings, hold_out=settings.eval_size)
    task = replace(task, held_out=[one for one in task.held_out if one.answer is not None])
    answered = replace(task, train=[one for one in task.train if one.answer is not None])
    if not answered.train:
        raise UserError("A reward model needs some problems with answers. Set --answer-column.")
    settings = settings.resolved(task, 3e-4 if is_from_scratch(settings.model) else 1e-6)
    with open_run("self-improve", settings, task) as run:
        others, policy = settings.other_rewards(), warm_start(run, settings, task)
        results: dict[str, dict[str, Any]] = {}
        for number in range(1, settings.rounds + 1):
            improved = improve(run, task, settings, number, policy)
            policy = improved.folder
            if improved.results:
                results.setdefault("start", improved.results["before"])
                results[f"round {number}"] = improved.results["after"]
        model, last = starting_model(settings, task, policy), settings.rounds + 1
        judge = train_judge(
            run,
            task,
            settings,
            last,
            policy,
            lambda: attempt_round(model, answered, settings, last),
        )
        method = grpo_against(judge, others, run, model, answered, settings)
        method = replace(method, controls=lambda end: results | best_of(end, judge, task, settings))
        return train(run, model, task, method)


def improve(
    run: Run, task: Task, settings: SelfImproveSettings, number: int, policy: str
) -> Trained:
    """One round. The same samples teach the reward model, and are then picked from."""
    model = starting_model(settings, task, policy)
    attempts = cache(lambda: attempt_round(model, task, settings, number))

    def pick() -> list[dict[str, Any]]:
        judge = train_judge(run, task, settings, number, policy, attempts)
        if found := best_solutions(attempts(), task, load_scorer(judge), settings.keep):
            return found
        raise UserError(f"No sample of round {number} was right. Raise --round-samples.")

    solutions = run.keep(f"solutions-{number}", pick)
    method = imitation(solutions, batch_size=settings.sft_batch_size, seed=settings.seed)
    staged = settings.of_stage(task, settings.imitation_steps, settings.imitation_learning_rate)
    return stage(run, f"sft-{number}", staged, task, model, lambda _: method)


def train_judge(
    run: Run,
    task: Task,
    settings: SelfImproveSettings,
    number: int,
    policy: str,
    attempts: Callable[[], Rollout],
) -> Model:
    """A reward model made from the round's policy, on the rankings of every round so far."""

    def rank() -> list[dict[str, Any]]:
        if (found := right_over_wrong(attempts())) or number > 1:
            return list(map(vars, found))
        raise UserError(
            f"No problem got both a right and a wrong sample: {attempts().correct.mean():.0%} were "
            "right. Raise --round-samples, or choose problems that the model sometimes solves."
        )

    rounds = range(1, number + 1)
    rankings = [Ranking(**one) for at in rounds for one in run.keep(f"rankings-{at}", rank)]
    lists = max(settings.verifier_batch_size // settings.round_samples, 1)
    method = reward_model(rankings, batch_size=lists, seed=settings.seed)
    staged = settings.of_stage(task, settings.verifier_steps, settings.verifier_learning_rate)
    model = with_reward_head(starting_model(settings, task, policy))
    return stage(run, f"reward-model-{number}", staged, task, model, lambda _: method).model


def best_of(
    model: Model, judge: Model, task: Task, settings: SelfImproveSettings
) -> dict[str, dict[str, Any]]:
    """The reward model's pick, beside a vote among the same samples."""
    problems, sampling = unseen_problems(task, settings), settings.sampling(settings.temperature)
    count, key = settings.best_of, jax.random.key(settings.seed)
    rollout = sample(model, task, problems, sampling, samples=count, key=key)
    found, _ = selection.compare(rollout, {"best": rollout.score(load_scorer(judge))})
    return {f"after, {way} of {count}": found[way] for way in ("best", "majority")}
