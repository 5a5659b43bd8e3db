"""Search as a source of training data: it finds right solutions that plain sampling does not."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from reasonjax.config import require_at_least
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.settings import NEED_NO_VERIFIER, SearchOptions, Strategy
from reasonjax.loop.settings import RunSettings
from reasonjax.model import Model
from reasonjax.scorers import Attempt
from reasonjax.search import Searcher, load_verifier, search
from reasonjax.search.verifier import check_verifier
from reasonjax.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class SearchingSettings(SearchOptions, RunSettings):
    search: Strategy | None = None
    """Find solutions by this search: in STaR, for the problems that greedy decoding fails."""
    search_verifier: str | None = None
    """What guides it: a trained verifier, judge:MODEL, FILE.py:NAME or checker."""
    search_samples: int = 8
    """Its budget, N."""

    def __post_init__(self) -> None:
        super(SearchOptions, self).__post_init__()
        super().__post_init__()
        require_at_least(self, search_samples=1)
        if self.search not in (None, *NEED_NO_VERIFIER) and not self.search_verifier:
            raise UserError(f"--search {self.search} needs a --search-verifier.")
        if self.search_verifier:
            if not self.search:
                raise UserError("--search-verifier guides a --search. Name one.")
            check_verifier(self.search_verifier)


def searched(
    model: Model, task: Task, problems: Sequence[Problem], settings: SearchingSettings
) -> list[list[Attempt]]:
    """Each problem's distinct solutions, the best scored first."""
    assert settings.search is not None
    name, key = settings.search_verifier, jax.random.key(settings.seed)
    verifier = load_verifier(name, task, settings.load_model) if name else None
    searcher = Searcher(model, task, settings.sampling(1.0), key, verifier, settings)
    groups = []
    for found in search(searcher, problems, settings.search, settings.search_samples):
        scores = found.scores or [0] * len(found.candidates)
        ranked = sorted(zip(scores, found.candidates, strict=True), key=lambda pair: -pair[0])
        groups.append(list({one.completion.text: one for _, one in ranked}.values()))
    return groups
