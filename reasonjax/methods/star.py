"""STaR (Zelikman et al. 2022): a model learns to reason from its own right answers. Each round:

1. the latest model answers some problems greedily, and the right solutions are kept;
2. it tries the others again with the answer as a hint, and those now right are kept without it;
3. the original model is fine-tuned on this round's solutions.

This approximates the policy gradient, sum_i E[1(right answer) * grad log p(solution | x_i)].
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Self

import jax

from reasonjax.config import require_at_least
from reasonjax.data.problem import Problem
from reasonjax.data.stream import stream
from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import Result, evaluate
from reasonjax.evaluation.prompting import FEW_SHOT_STOP, few_shot, hinted
from reasonjax.loop import Experience, Method, Run, Step, display
from reasonjax.loop.held_out import unseen_problems
from reasonjax.loop.likelihood import likelihood_loss
from reasonjax.loop.rationales import (
    RationaleSettings,
    accepted,
    as_rationale,
    as_sample,
    lesson,
    rationale,
)
from reasonjax.loop.searching import SearchingSettings, searched
from reasonjax.model import Model, is_from_scratch
from reasonjax.report.curves import Curve, Point
from reasonjax.rewards.scored import check_problems
from reasonjax.rollouts import sample
from reasonjax.run_folder.files import Record
from reasonjax.sampler import Sampling, encode_prompts
from reasonjax.scorers import Attempt, Scorer, correct
from reasonjax.tasks.task import Task

_HINT = re.compile(r"\bhint", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class StarSettings(RationaleSettings, SearchingSettings):
    steps: int = 1_000_000
    """The most updates, over all rounds. A later round that would not fit is not begun."""
    sft_steps: int = 400

    rounds: int = 5
    """Times to collect solutions and fine-tune the original model on them."""
    problems_per_round: int = 3000
    """Problems drawn for each round."""
    round_steps: int | None = None
    """Updates in the first round. By default 40, or 300 for a fresh model."""
    round_growth: float = 1.2
    """Each round has this many times the steps of the one before."""
    round_extra_steps: int = 0
    """And this many more. The paper's addition has 300 steps, a growth of 1, and 20 more."""
    rationalise: bool = True
    """Try failed problems again, with the answer as a hint."""
    hint: str = "Hint: the answer is {{answer}}"
    """The line that then goes before the question."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, rounds=1, problems_per_round=1)
        require_at_least(self, round_steps=1, round_growth=1, round_extra_steps=0)
        if "{{answer}}" not in self.hint:
            raise UserError("--hint must contain {{answer}}, where the answer is to go.")

    def round_lengths(self) -> list[int]:
        """Round k, from 0, has floor(round_steps * growth^k) + k * extra steps."""
        assert self.round_steps is not None, "call resolved() first"
        lengths: list[int] = []
        for k in range(self.rounds):
            grown = round(self.round_steps * self.round_growth**k, 6)  # 125 * 1.2**3 is not 216
            length = math.floor(grown) + k * self.round_extra_steps
            # Cut short, a round would leave a worse model than the one before it.
            if sum(lengths) + length > self.steps:
                break
            lengths.append(length)
        return lengths or [self.steps]

    def resolved(self, task: Task | None, learning_rate: float) -> Self:
        first = self.round_steps or (300 if is_from_scratch(self.model) else 40)
        settings = dataclasses.replace(super().resolved(task, learning_rate), round_steps=first)
        return dataclasses.replace(settings, steps=sum(settings.round_lengths()))


@dataclass(frozen=True)
class Prompter:
    """How problems are put to the model while it collects. Training sees the bare problem."""

    settings: StarSettings
    examples: Sequence[Problem] = ()  # worked ones, which the sampler computes once for a batch
    rehearsed: Sequence[Problem] = ()  # for a model that cannot read examples, and trains on them

    def ask(self, problem: Problem, *, hint: bool) -> Problem:
        *examples, problem = (
            hinted(one, self.settings.hint) if hint else one for one in (*self.examples, problem)
        )
        return few_shot(problem, examples) if examples else problem

    @property
    def sampling(self) -> Sampling:
        greedy = self.settings.sampling(0)
        stop = (*greedy.stop, FEW_SHOT_STOP) if self.examples else greedy.stop
        return dataclasses.replace(greedy, stop=stop)


def collect_rationales(
    model: Model,
    task: Task,
    problems: Sequence[Problem],
    scorers: dict[str, Scorer],
    prompter: Prompter,
) -> list[Record]:
    """Steps 1 and 2: at most one rationale for each problem, marked as `hinted` or not."""
    settings, sampling, key = prompter.settings, prompter.sampling, jax.random.key(0)  # greedy

    def solve(problems: Sequence[Problem], hint: bool) -> list[Attempt]:
        asked = [prompter.ask(problem, hint=hint) for problem in problems]
        prompts = encode_prompts(model, asked, sampling.max_tokens)
        # The attempts hold the bare problems, so neither a scorer nor a record sees a hint.
        rollout = sample(model, task, problems, sampling, samples=1, key=key, prompts=prompts)
        return accepted(rollout.attempts, scorers, settings)

    def unsolved() -> list[Problem]:
        solved = {id(attempt.problem) for attempt in unaided}
        return [problem for problem in problems if id(problem) not in solved]

    unaided = solve(problems, hint=False)
    if settings.search and (failed := unsolved()):
        found = [one for group in searched(model, task, failed, settings) for one in group]
        unaided += {
            id(one.problem): one for one in accepted(found, scorers, settings)[::-1]
        }.values()
    failed = unsolved()
    aided = solve(failed, hint=True) if settings.rationalise and failed else []
    return [rationale(one) | {"hinted": False} for one in unaided] + [
        rationale(one) | {"hinted": True} for one in aided if not _cites_the_hint(one)
    ]


def _cites_the_hint(attempt: Attempt) -> bool:
    """ "As the hint says" makes no sense once the hint is gone."""
    in_question = _HINT.search(attempt.problem.question)
    return bool(_HINT.search(attempt.completion.text)) and not in_question


def yields(records: Sequence[Record], drawn: int, rationalise: bool) -> dict[str, float]:
    """The fraction of the problems solved unaided, and the fraction of the rest with a hint."""
    aided = sum(record["hinted"] for record in records)
    unaided = len(records) - aided
    found = {"yield/unhinted": unaided / drawn}
    if rationalise and unaided < drawn:
        found["yield/hinted"] = aided / (drawn - unaided)
    return found


def star(
    run: Run,
    model: Model,
    original: Callable[[], Model],
    task: Task,
    scorers: dict[str, Scorer],
    prompter: Prompter,
) -> Method:
    """`original` loads the weights that `model` starts with, afresh."""
    settings, lengths = prompter.settings, prompter.settings.round_lengths()
    places = [(k, offset) for k, length in enumerate(lengths) for offset in range(length)]
    # A worked example's own solution would be there to copy.
    shown = {example.question for example in prompter.examples}
    pool = [problem for problem in task.train if problem.question not in shown]
    _check(model, dataclasses.replace(task, train=pool), scorers, prompter)
    drawn, progress = min(settings.problems_per_round, len(pool)), _Progress(run, task, settings)
    latest: dict[int, tuple[list[Record], Callable[[int], list[Record]] | None]] = {}

    def load_round(k: int, model: Model) -> None:
        problems = Random(f"{settings.seed}/{k}").sample(pool, drawn)
        records = run.keep(
            f"round-{k + 1}", lambda: collect_rationales(model, task, problems, scorers, prompter)
        )
        batch_size, seed = settings.batch_size, settings.seed + k
        latest.clear()
        taught = records + [as_rationale(problem) for problem in prompter.rehearsed]
        latest[k] = records, stream(taught, batch_size=batch_size, seed=seed) if records else None

    def collect(step: Step) -> Experience:
        k, offset = places[step.number]
        if k not in latest:
            load_round(k, step.model)
        records, batch_at = latest[k]
        metrics = yields(records, drawn, settings.rationalise)
        metrics |= {"round": k + 1, "rationales": len(records)}
        if offset == 0:
            progress.begin_round(k, step.model, metrics)
        if batch_at is None:
            return Experience([], metrics)
        batch = batch_at(offset)
        return Experience(
            [lesson(step.model, batch)],
            metrics,
            list(map(as_sample, batch)) if offset == 0 else [],
            learning_rate=dataclasses.replace(settings, steps=lengths[k]).rate_at(offset),
            restart_from=original().params if k and offset == 0 else None,
        )

    def finish(model: Model) -> dict[str, Result]:
        progress.measure(len(lengths), model)
        if not prompter.examples:
            return {}
        # Some of the gain over `before` is only the format, which the examples teach as well.
        asked = [prompter.ask(problem, hint=False) for problem in progress.held_out]
        prompted = evaluate(original(), task, asked, prompter.sampling, key=jax.random.key(0))
        return {f"before, {len(prompter.examples)}-shot": prompted.result()}

    note = f"Steps in each round: {', '.join(map(str, lengths))}."
    return Method(collect, likelihood_loss, controls=finish, notes=(note,))


def _check(model: Model, task: Task, scorers: dict[str, Scorer], prompter: Prompter) -> None:
    """Find a problem that cannot be asked now, and not some rounds into the run."""
    hint, max_tokens = prompter.settings.rationalise, prompter.sampling.max_tokens
    if not task.train:
        raise UserError("Every problem is one of the worked examples. Lower --shots.")
    for problem in (*prompter.examples, *task.train):
        if hint and problem.answer is None:
            raise UserError(
                f"{problem.origin} has no answer to give as a hint. "
                "Set --answer-column, or give a --reward and --no-rationalise."
            )
    try:
        model.tokenizer.encode(prompter.settings.hint.replace("{{answer}}", "") if hint else "")
    except UserError as error:
        raise UserError(f"{error} Reword --hint, or give --no-rationalise.") from error
    asked = [prompter.ask(problem, hint=hint) for problem in task.train]
    checked = correct in scorers.values()
    check_problems(model, dataclasses.replace(task, train=asked), max_tokens, need_answers=checked)


class _Progress:
    """What each round yields, and its held-out accuracy by stratum: as text and as charts."""

    def __init__(self, run: Run, task: Task, settings: StarSettings) -> None:
        self.run, self.task, self.sampling = run, task, settings.sampling(0)
        problems = unseen_problems(task, settings)
        self.held_out = problems if all(problem.answer for problem in problems) else []

    def begin_round(self, k: int, model: Model, metrics: Record) -> None:
        self.measure(k, model)
        text = f"Round {k + 1}: {metrics['yield/unhinted']:.1%} solved unaided"
        if "yield/hinted" in metrics:
            text += f", and {metrics['yield/hinted']:.1%} of the rest with a hint"
        display.say(f"{text}.")
        if not metrics["rationales"]:
            self.run.warn(
                f"round-{k + 1}",
                f"round {k + 1} kept no solution, so it trains nothing. Raise --max-tokens, "
                "show worked examples with --shots, or start from a stronger model.",
            )

    def measure(self, rounds: int, model: Model) -> None:
        """`model` has had so many rounds. Earlier ones' results are read back."""
        if not self.held_out:
            return

        def result() -> list[Result]:
            key = jax.random.key(0)
            return [evaluate(model, self.task, self.held_out, self.sampling, key=key).result()]

        lines: dict[str, list[Point]] = {}
        for k in range(rounds + 1):
            (found,) = self.run.keep(f"accuracy-{k}", result)
            for name, one in {"all": found, **found["strata"]}.items():
                point = Point(k, one["accuracy"], one["low"], one["high"])
                lines.setdefault(name, []).append(point)
        self.run.plot("rounds", Curve("Held-out accuracy by round", "round", "accuracy", lines))
