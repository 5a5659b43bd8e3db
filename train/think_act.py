"""Think and Action (arXiv 2502.13475): SFT on dialogues, then RL on format + consistency.

Each round labels pairs from the current and the initial policy, trains the consistency model on
them, and trains the policy against it. The result is task completion, which neither model sees.
"""

from dataclasses import asdict, dataclass, replace
from functools import partial
from random import Random
from typing import Literal, Self

import jax

from reasonjax.config import require_at_least
from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import Result
from reasonjax.loop import (
    Method,
    Run,
    Trained,
    WarmStartSettings,
    display,
    open_run,
    stage,
    starting_model,
    train,
)
from reasonjax.loop.held_out import unseen_problems
from reasonjax.methods.consistency import consistency, held_out_results, simulated_pair
from reasonjax.methods.grpo import GrpoSettings, grpo
from reasonjax.methods.self_play import in_rounds
from reasonjax.methods.turn_by_turn import turn_by_turn
from reasonjax.model import Model, is_from_scratch, require_policy
from reasonjax.rewards.well_formed import well_formed
from reasonjax.rollouts import sample
from reasonjax.tasks.dialogues.format import is_dialogue
from reasonjax.tasks.load import load_task
from reasonjax.tasks.task import Task
from reasonjax.verifiers import pair_labels
from reasonjax.verifiers.consistency import FRAME, Pair, aligned, consistency_scorer, with_head
from reasonjax.warm_start import imitation_stage


@dataclass(frozen=True, kw_only=True)
class ThinkActSettings(GrpoSettings, WarmStartSettings):
    model: str = "tiny-chat"
    data: str = "dialogues"
    steps: int = 300
    eval_size: int = 500
    prompts_per_step: int = 16
    group_size: int = 4
    temperature: float = 0.8
    baseline: Literal["standardised", "centred", "leave-one-out"] = "centred"
    supervision: Literal["outcome", "process", "segment"] = "segment"
    kl: float = 0.0
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    checkpoint_every: int = 200
    logged_samples: int = 8
    most_calls: int = 3
    sft_steps: int | None = None  # type: ignore[assignment]
    """Of imitating the dialogues. By default three times --steps, or 13 for a fresh model."""
    sft_accuracy: float | None = 0.7
    """A model without weights stops imitating once it completes this share of some dialogues."""

    rounds: int = 3
    """Times to label pairs and train the consistency model. They share --steps evenly."""
    pair_dialogues: int | None = None
    """That each policy plays in a round, to make pairs. By default twice --steps, up to 1,024."""
    labels: str = "simulator"
    """Who says whether a pair is consistent: simulator, judge:MODEL, or people."""
    consistency_model: str | None = None
    """Where that model starts, such as a smaller one. By default, from the policy after SFT."""
    consistency_steps: int | None = None
    """Its updates in the first round; later ones have a twentieth. The default is as for SFT."""
    consistency_batch_size: int = 32
    """Pairs in each of them."""
    consistency_learning_rate: float | None = None
    """By default, 2e-3 if --model has no weights, and else 1e-5."""
    turn_by_turn: bool = False
    """Learn the reply to each dialogue's first message, then to the first two, and so on."""
    control: bool = True
    """When evaluating, also train on the format reward alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, rounds=1, pair_dialogues=1, consistency_steps=1)
        require_at_least(self, consistency_batch_size=1, consistency_learning_rate=0)
        if self.labels not in ("simulator", "people") and not self.labels.startswith("judge:"):
            raise UserError(
                f"--labels is {self.labels!r}; it must be simulator, judge:MODEL or people."
            )
        if self.reward or self.reward_weight:
            raise UserError(
                "The reward here is format + consistency. For others, use the recipe grpo."
            )

    def resolved(self, task: Task | None, learning_rate: float) -> Self:
        fresh = is_from_scratch(self.model)
        has_goals = task is not None and all(problem.answer for problem in task.train)
        supervised = (13 if fresh else 3) * self.steps
        rows = {"row_length": 512, "rows_per_device": 2} if fresh and not self.row_length else {}
        settings = replace(
            self,
            sft_steps=self.sft_steps or supervised,
            sft_accuracy=self.sft_accuracy if fresh and has_goals else None,
            pair_dialogues=self.pair_dialogues or min(2 * self.steps, 1024),
            consistency_steps=self.consistency_steps or supervised,
            **rows,  # type: ignore[arg-type]
        )
        return WarmStartSettings.resolved(settings, task, learning_rate)


def main(settings: ThinkActSettings) -> Trained:
    task = load_task(settings, hold_out=settings.eval_size)
    _check(task, settings)
    settings = settings.resolved(task, 3e-4 if is_from_scratch(settings.model) else 1e-6)
    with open_run("think-act", settings, task) as run:
        initial = imitation_stage(run, settings, task, words=FRAME)
        controls = format_only(run, task, settings, initial)

        def method_of(number: int, policy: Model) -> Method:
            judge = train_consistency(run, task, settings, number, policy, initial)
            scorers = {"format": well_formed, "consistency": consistency_scorer(judge)}
            if settings.turn_by_turn:
                return turn_by_turn(run, task, lambda cut: grpo(policy, cut, scorers, settings))
            return grpo(policy, task, scorers, settings)

        round_steps = -(-settings.steps // settings.rounds)

        def at_the_end(policy: Model) -> dict[str, Result]:
            judge = settings.load_model(_judge_folder(run, -(-settings.steps // round_steps)))
            return controls | held_out_results(judge, unseen_problems(task, settings), task.train)

        model = starting_model(settings, task, initial)
        method = replace(in_rounds(method_of, model, round_steps), controls=at_the_end)
        return train(run, model, task, method)


def _check(task: Task, settings: ThinkActSettings) -> None:
    if not is_dialogue(task.train[0].columns):
        raise UserError(
            f"{settings.data} holds no dialogues. To offer actions on it, use the recipe grpo."
        )
    if settings.labels.startswith("judge:"):
        require_policy(settings.labels.removeprefix("judge:"))
    turns = (turn for problem in task.train for turn in problem.columns["turns"])
    if settings.labels == "simulator" and not all("wordings" in turn for turn in turns):
        raise UserError(
            "The simulator can label only generated dialogues, whose every wording it knows. "
            "Give --labels judge:MODEL or --labels people."
        )


def format_only(
    run: Run, task: Task, settings: ThinkActSettings, initial: str
) -> dict[str, Result]:
    if not (settings.control and settings.eval_size):
        return {}
    display.say("Control: the format reward alone.")
    model = starting_model(settings, task, initial)
    method = grpo(model, task, {"format": well_formed}, replace(settings, supervision="outcome"))
    results = stage(run, "format-only", settings, task, model, lambda _: method).results
    return {"format only": results["after"]} if results else {}


def _judge_folder(run: Run, number: int) -> str:
    return str(run.folder / f"stages/consistency-{number}")


def train_consistency(
    run: Run, task: Task, settings: ThinkActSettings, number: int, policy: Model, initial: str
) -> Model:
    """The last round's model learns on, from the pairs of every round so far."""
    label = partial(labelled_pairs, run, task, settings, number, policy, initial)
    pairs = [Pair(**one) for at in range(1, number + 1) for one in run.keep(f"pairs-{at}", label)]
    start = _judge_folder(run, number - 1) if number > 1 else settings.consistency_model or initial
    model = with_head(starting_model(settings, task, start, keep_heads=True))
    steps = max((settings.consistency_steps or 0) // (20 if number > 1 else 1), 1)
    staged = settings.of_stage(task, steps, settings.consistency_learning_rate)
    size, seed = settings.consistency_batch_size, settings.seed + number
    method = consistency(task.train, pairs, batch_size=size, seed=seed)
    return stage(run, f"consistency-{number}", staged, task, model, lambda _: method).model


def labelled_pairs(
    run: Run, task: Task, settings: ThinkActSettings, number: int, policy: Model, initial: str
) -> list[dict[str, object]]:
    def play() -> list[dict[str, object]]:
        random = Random(f"pairs {number} of {settings.seed}")
        found: dict[tuple[str, str], object] = {}
        for model in [policy, settings.load_model(initial)] if number > 1 else [policy] * 2:
            problems = random.sample(task.train, min(settings.pair_dialogues or 1, len(task.train)))
            sampling, key = settings.sampling(1.0), jax.random.key(random.getrandbits(31))
            for attempt in sample(model, task, problems, sampling, samples=1, key=key).attempts:
                found |= {(t["target"], text): t for t, text in aligned(attempt) if t and text}
        return [{"turn": turn, "text": text} for (_, text), turn in found.items()]

    played = run.keep(f"segments-{number}", play)  # before any labelling, which may take days
    texts = [(one["turn"]["target"], one["text"]) for one in played]
    if settings.labels == "simulator":
        pairs = [simulated_pair(one["turn"], one["text"]) for one in played]
    elif settings.labels == "people":
        name = f"pairs-{number}-to-label"
        run.keep(name, lambda: [one.record() for one in pair_labels.as_solutions(texts)])
        asked = run.folder / f"data/{name}.jsonl"
        pairs = pair_labels.by_person(
            texts, asked, asked.with_name(f"pairs-{number}-labelled.jsonl")
        )
    else:
        pairs = pair_labels.by_judge(
            settings.load_model(settings.labels.removeprefix("judge:")), texts
        )
    if len(pairs) < len(texts):
        display.say(f"{len(texts) - len(pairs):,} of {len(texts):,} pairs got no verdict.")
    return list(map(asdict, pairs))
