"""Self-play: a generator learns by GRPO against a verifier, which each round retrains."""

from dataclasses import dataclass
from random import Random
from typing import Literal

import jax

from reasonjax.config import require_at_least
from reasonjax.data.step_labels import LabelledSolution
from reasonjax.errors import UserError
from reasonjax.loop import Method, Run, Trained, open_run, stage, starting_model, train
from reasonjax.methods.self_play import in_rounds, with_replay, worth_learning
from reasonjax.methods.verifier import verifier
from reasonjax.model import Model, is_from_scratch
from reasonjax.rounds import RoundSettings, attempt_round, grpo_against
from reasonjax.tasks.load import load_task
from reasonjax.tasks.task import Task, require_answers
from reasonjax.verifiers import heads, labelling
from reasonjax.warm_start import warm_start


@dataclass(frozen=True, kw_only=True)
class SelfPlaySettings(RoundSettings):
    data: str = "chain"
    sft_accuracy: float | None = 0.5
    round_problems: int = 2048
    verifier_steps: int = 300
    round_steps: int = 50
    """The generator's steps against each verifier. At --steps or more, the first stays frozen."""
    verifier: str | None = None
    """A trained ORM or PRM for the first round. By default, one is trained from the generator."""
    verifier_role: Literal["orm", "prm"] = "prm"
    """What that one judges: the outcome, or each step."""
    first_verifier_steps: int = 2000
    """Its updates."""
    solving_weight: float = 1.0
    """In a verifier's loss, the weight of imitating what its labels call right."""
    rollouts: int = 8
    """From each step, to label it for a PRM, where the task has no exact step checker."""
    replay: float = 0.1
    """The least fraction of a verifier's examples that comes from earlier rounds; 0 is none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, round_steps=1, first_verifier_steps=1, rollouts=1, solving_weight=0)
        if not 0 <= self.replay < 1:
            raise UserError(f"--replay is {self.replay}; it must be at least 0, and below 1.")


def main(settings: SelfPlaySettings) -> Trained:
    task = load_task(settings, hold_out=settings.eval_size)
    require_answers(task.train, "Self-play labels samples by it. Set --answer-column.")
    settings = settings.resolved(task, 3e-4 if is_from_scratch(settings.model) else 1e-6)
    with open_run("self-play", settings, task) as run:
        others = settings.other_rewards()
        start = warm_start(run, settings, task)

        def method_of(number: int, generator: Model) -> Method:
            judge = update_verifier(run, task, settings, number, generator, start)
            since = (number - 1) * settings.round_steps
            return grpo_against(judge, others, run, generator, task, settings, since)

        model = starting_model(settings, task, start)
        return train(run, model, task, in_rounds(method_of, model, settings.round_steps))


def update_verifier(
    run: Run, task: Task, settings: SelfPlaySettings, number: int, generator: Model, start: str
) -> Model:
    """The verifier's turn: the last one learns from the generator's samples, and from replay."""
    first = 2 if settings.verifier else 1  # the first round in which one is trained
    last = (
        str(run.folder / f"stages/verifier-{number - 1}") if number > first else settings.verifier
    )
    model = starting_model(settings, task, last or start, keep_heads=True)
    if not last:
        model = heads.with_head(model, settings.verifier_role)
    if model.role not in ("orm", "prm"):
        raise UserError(f"--verifier {last} must be an ORM or a PRM; its role is {model.role!r}.")
    if number < first:
        return model

    def produce() -> list[dict[str, object]]:
        found = lessons(generator, model, task, settings, number, is_trained=bool(last))
        return [solution.record() for solution in found]

    *earlier, fresh = (
        [LabelledSolution.from_record(record) for record in run.keep(f"round-{at}", produce)]
        for at in range(first, number + 1)
    )
    replayed = [solution for round_ in earlier for solution in round_]
    solutions = with_replay(fresh, replayed, settings.replay, Random(f"{settings.seed} {number}"))
    if len({solution.outcome for solution in solutions}) < 2:
        run.warn("outcomes", f"Round {number}'s verifier saw only right, or only wrong, solutions.")
    steps = settings.verifier_steps if last else settings.first_verifier_steps
    staged = settings.of_stage(task, steps, settings.verifier_learning_rate)
    method = verifier(
        model,
        solutions,
        batch_size=settings.verifier_batch_size,
        seed=settings.seed,
        solving_weight=settings.solving_weight,
    )
    return stage(run, f"verifier-{number}", staged, task, model, lambda _: method).model


def lessons(
    generator: Model,
    judge: Model,
    task: Task,
    settings: SelfPlaySettings,
    number: int,
    is_trained: bool,
) -> list[LabelledSolution]:
    """Of a round's samples, at most half, with true labels."""
    rollout = attempt_round(generator, task, settings, number)
    found = [labelling.by_answer(attempt) for attempt in rollout.attempts]
    scores = [one.value for one in heads.score_solutions(judge, found)] if is_trained else None
    size = max(len(found) // 2, 2) if is_trained else 2 * len(found)
    found = worth_learning(found, scores, size, Random(f"{settings.seed} {number}"))
    if judge.role == "orm":
        return found
    if task.check_steps:
        return labelling.by_checker(task.check_steps, found)
    sampling, key = settings.sampling(settings.temperature), jax.random.key(settings.seed + number)
    return labelling.by_rollouts(
        generator, task, found, sampling, rollouts=settings.rollouts, soft=False, key=key
    )
