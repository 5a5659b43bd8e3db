"""A rollout with each reward's scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reasonjax.model import Model
from reasonjax.rollouts import Rollout
from reasonjax.sampler import encode_prompts
from reasonjax.sampler.prompts import surely_fits
from reasonjax.scorers import Score, Scorer
from reasonjax.tasks.task import Task, require_answers


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    scores: dict[str, list[list[Score]]]  # by the reward's name, [prompt][member]

    @classmethod
    def by(cls, scorers: dict[str, Scorer], rollout: Rollout) -> Self:
        return cls(rollout, {name: rollout.score(scorer) for name, scorer in scorers.items()})

    @classmethod
    def gathered(cls, places: Sequence[tuple[Self, int]]) -> Self:
        """The group at each place, which is a rollout and an index in it."""
        prompts = [scored.rollout.prompts[at] for scored, at in places]
        groups = [scored.rollout.groups[at] for scored, at in places]
        names = places[0][0].scores
        scores = {name: [scored.scores[name][at] for scored, at in places] for name in names}
        return cls(Rollout(prompts, groups), scores)

    @property
    def values(self) -> dict[str, np.ndarray]:
        """Each reward as `[prompts, group]`."""
        return {
            name: np.array([[one.value for one in group] for group in groups], np.float64)
            for name, groups in self.scores.items()
        }

    def metrics(self) -> dict[str, float]:
        means = {f"reward/{name}": float(part.mean()) for name, part in self.values.items()}
        for name, groups in self.scores.items():
            if share := np.mean([[score.unparseable for score in group] for group in groups]):
                means[f"unparseable/{name}"] = float(share)
        return self.rollout.metrics() | means

    def records(self, count: int) -> list[dict[str, Any]]:
        """The first lines of samples.jsonl."""
        flat = {name: [s for group in all_ for s in group] for name, all_ in self.scores.items()}
        return [
            attempt.record() | {"rewards": {name: all_[at].value for name, all_ in flat.items()}}
            for at, attempt in enumerate(self.rollout.attempts[:count])
        ]


def check_problems(model: Model, task: Task, max_tokens: int, *, need_answers: bool) -> None:
    """Find a bad record now, and not hours into the run."""
    if need_answers:
        require_answers(task.train, "To check samples, set --answer-column, or give a --reward.")
    for problem in task.train:
        if not surely_fits(problem, model.params.spec.context - max_tokens):
            encode_prompts(model, [problem], max_tokens)
