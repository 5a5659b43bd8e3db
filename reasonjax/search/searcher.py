"""What a search is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import Result, summarise
from reasonjax.evaluation.settings import SearchOptions
from reasonjax.model import Model
from reasonjax.nn.params import count, declare
from reasonjax.sampler import Sampling
from reasonjax.scorers import Attempt, Score
from reasonjax.search.verifier import Verifier
from reasonjax.tasks.task import Task, Verdict

_DRAWN_TREES = 3  # in a report


class Cost(NamedTuple):
    """Of one problem."""

    tokens: int  # generated
    verifier_tokens: int
    verifier_calls: int
    flops: int


@dataclass(frozen=True)
class Found:
    """One problem's search."""

    chosen: Attempt
    candidates: list[Attempt]  # every finished solution
    scores: list[float]  # of the candidates, if there is a verifier
    cost: Cost
    tree: list[dict[str, Any]] | None = None  # of a search over steps, as a report draws it


@dataclass(frozen=True)
class Searcher:
    model: Model
    task: Task
    sampling: Sampling
    key: jax.Array
    verifier: Verifier | None = None
    options: SearchOptions = field(default_factory=SearchOptions)
    cached: bool = True  # False computes every prefix again, to compare with

    def needs_verifier(self, strategy: str) -> Verifier:
        if self.verifier is None:
            raise UserError(f"--search {strategy} needs a --verifier.")
        return self.verifier

    def cost(self, read: int, generated: int, scored: Sequence[tuple[Attempt, Score]]) -> Cost:
        """2 x weights x tokens, for the policy and the verifier. `read` counts prompts' tokens."""
        judge = self.verifier.model if self.verifier else None
        judged = self.verifier.tokens(scored) if self.verifier else 0
        flops = weights(self.model) * (read + generated) + (weights(judge) * judged if judge else 0)
        return Cost(generated, judged, len(scored), 2 * flops)


def weights(model: Model) -> int:
    return count(declare(model.params.spec))


def result(found: Sequence[Found]) -> Result:
    """How often the delivered answer was right, and what all the problems cost together."""
    problems = [one.chosen.problem for one in found]
    verdicts = [one.chosen.verdict or Verdict("ungraded") for one in found]
    total = Cost(*map(sum, zip(*(one.cost for one in found), strict=True)))
    return summarise(problems, verdicts, total.tokens) | total._asdict()


def records(found: Sequence[Found]) -> list[dict[str, Any]]:
    """A line of samples.jsonl for each delivered answer. The first few have their trees."""
    return [
        one.chosen.record() | ({"tree": one.tree} if one.tree and at < _DRAWN_TREES else {})
        for at, one in enumerate(found)
    ]
