"""For recipes that train a verifier on their policy's samples, and the policy against it."""

from dataclasses import dataclass, replace
from random import Random
from typing import Literal

import jax

from reasonjax.config import require_at_least
from reasonjax.errors import UserError
from reasonjax.loop import Method, Run, WarmStartSettings, display
from reasonjax.loop.watch import watch_verifiers
from reasonjax.methods.grpo import GrpoSettings, grpo
from reasonjax.model import Model
from reasonjax.rewards.load import ModelReward, load_scorers, thresholds
from reasonjax.rollouts import Rollout, sample
from reasonjax.scorers import Scorer
from reasonjax.tasks.task import Task
from reasonjax.verifiers.load import load_scorer


@dataclass(frozen=True, kw_only=True)
class RoundSettings(GrpoSettings, WarmStartSettings):
    prompts_per_step: int = 32
    group_size: int = 4
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    warmup_steps: int = 10
    sft_accuracy: float | None = 0.3
    reward: tuple[str, ...] = ()
    """Rewards besides the run's own verifier: 'correct', FILE.py:NAME or another verifier."""

    round_problems: int = 1024
    """Training problems that the policy attempts in each round."""
    round_samples: int = 4
    """Its attempts at each."""
    verifier_steps: int = 100
    """The verifier's updates in each round."""
    verifier_batch_size: int = 32
    """Solutions in each of them."""
    verifier_learning_rate: float | None = None
    """By default, 2e-3 if --model has no weights, and else 1e-5."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, round_problems=1, round_samples=1, verifier_steps=1)
        require_at_least(self, verifier_batch_size=1, verifier_learning_rate=0)
        if self.reward_weight and not self.reward:
            raise UserError("--reward-weight is for each --reward. The verifier's weight is 1.")
        if self.on_device == "on":
            raise UserError("The host retrains the verifier between steps. Drop --on-device on.")

    def other_rewards(self) -> dict[str, Scorer]:
        scorers = load_scorers(self.reward, self.load_model, self.reduction) if self.reward else {}
        if "verifier" in scorers:
            raise UserError("The run's own reward is called verifier. Rename that --reward.")
        return scorers


def attempt_round(model: Model, task: Task, settings: RoundSettings, number: int) -> Rollout:
    """Each round draws its own problems and samples, apart from those of any step."""
    random = Random(f"round {number} of {settings.seed}")
    problems = random.sample(task.train, min(settings.round_problems, len(task.train)))
    display.say(f"Round {number}: attempting {len(problems):,} problems.")
    sampling, key = settings.sampling(settings.temperature), jax.random.key(random.getrandbits(31))
    return sample(model, task, problems, sampling, samples=settings.round_samples, key=key)


def grpo_against(
    verifier: Model,
    others: dict[str, Scorer],
    run: Run,
    model: Model,
    task: Task,
    settings: RoundSettings,
    since: int = 0,
) -> Method:
    """GRPO, watched for reward hacking. `since` is the first step that this verifier rewards."""
    scorers = {
        "verifier": ModelReward(verifier, load_scorer(verifier, reduction=settings.reduction))
    } | others
    weights = settings.reward_weight and (1.0, *settings.reward_weight)
    settings = replace(settings, reward=tuple(scorers), reward_weight=weights)
    return grpo(model, task, scorers, settings, watch_verifiers(run, thresholds(scorers), since))
