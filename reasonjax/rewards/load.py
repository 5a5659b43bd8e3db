"""What --reward can name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from etils import epath

from reasonjax.errors import UserError
from reasonjax.model import Model, load_model
from reasonjax.rewards.functions import load_function
from reasonjax.rewards.well_formed import well_formed
from reasonjax.scorers import Attempt, Score, Scorer, correct
from reasonjax.verifiers.heads import Reduction
from reasonjax.verifiers.load import open_verifier, split_judge


@dataclass(frozen=True)
class ModelReward:
    """A scorer that is a model, which a policy can learn to fool.

    The easiest way is to give no answer, which a verifier has hardly seen, so that scores 0. A
    preference model has no zero, and its replies need no answer.
    """

    model: Model
    score: Scorer

    def __call__(self, attempts: Sequence[Attempt]) -> list[Score]:
        scores = self.score(attempts)
        if self.model.role == "preference":
            return scores
        pairs = zip(attempts, scores, strict=True)
        return [score if _has_answer(attempt) else _failed(score) for attempt, score in pairs]


def _has_answer(attempt: Attempt) -> bool:
    if attempt.verdict is None:
        return attempt.completion.stop_reason != "length"
    return attempt.correct or attempt.verdict.answer is not None


def _failed(score: Score) -> Score:
    return replace(score, value=0.0, steps=score.steps and (*score.steps[:-1], 0.0))


def load_scorers(
    names: Sequence[str],
    load: Callable[[str], Model] = load_model,
    reduction: Reduction = "product",
) -> dict[str, Scorer]:
    """Scorers by their short names. No names means `correct` alone."""
    scorers: dict[str, Scorer] = {}
    for name in names or ["correct"]:
        short, scorer = _load(name, load, reduction)
        if short in scorers:
            raise UserError(f"Two rewards are called {short}. Give each its own name.")
        scorers[short] = scorer
    return scorers


def _load(name: str, load: Callable[[str], Model], reduction: Reduction) -> tuple[str, Scorer]:
    file, _, function = name.rpartition(":")
    if name == "correct":
        return name, correct
    if name == "format":
        return name, well_formed
    if file.endswith(".py"):
        return function, load_function(file, function)
    judge, _ = split_judge(name)
    if name.endswith(".py") or not (judge or "/" in name or epath.Path(name).is_dir()):
        raise UserError(
            f"--reward is {name!r}; it must be 'correct', 'format', FILE.py:NAME, a verifier or "
            "judge:MODEL."
        )
    return judge or epath.Path(name).name, ModelReward(*open_verifier(name, load, reduction))


def thresholds(scorers: dict[str, Scorer]) -> dict[str, float | None]:
    """The score above which each model accepts a solution. A preference model has no such scale."""
    return {
        name: None if scorer.model.role == "preference" else 0.5
        for name, scorer in scorers.items()
        if isinstance(scorer, ModelReward)
    }
