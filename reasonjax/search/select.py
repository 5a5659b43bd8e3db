"""Choose one of several finished solutions. No choice sees the reference."""

from collections.abc import Sequence

from reasonjax.errors import UserError
from reasonjax.evaluation.statistics import majority
from reasonjax.rollouts import Rollout
from reasonjax.scorers import Attempt, Score
from reasonjax.search.searcher import Found, Searcher


def pick(how: str, answers: Sequence[str | None], scores: Sequence[float]) -> int:
    """An index. One without an answer is picked only if all are.

    majority    the commonest answer
    best-of-n   the highest score
    weighted    the answer whose scores add up highest, and of those solutions the best
    """
    if how == "majority":
        return majority(answers)
    if how == "weighted":
        if min(scores) < 0:
            raise UserError("A weighted vote needs scores of 0 or more. Use --search best-of-n.")
        winner = answers[majority(answers, scores)]
        answers = [answer if answer == winner else None for answer in answers]
    return max(range(len(answers)), key=lambda at: (answers[at] is not None, scores[at]))


def answers_of(attempts: Sequence[Attempt]) -> list[str | None]:
    return [one.verdict.answer if one.verdict else None for one in attempts]


def select(searcher: Searcher, rollout: Rollout, how: str) -> list[Found]:
    """Among independent samples."""
    scores: list[list[Score]] = [[] for _ in rollout.groups]
    if how != "majority":
        scores = rollout.score(searcher.needs_verifier(how).scorer)
    found = []
    for prompt, group, own in zip(rollout.prompts, rollout.groups, scores, strict=True):
        values, generated = [one.value for one in own], sum(a.completion.sampled for a in group)
        cost = searcher.cost(len(prompt), generated, list(zip(group, own, strict=False)))
        found.append(Found(group[pick(how, answers_of(group), values)], group, values, cost))
    return found
