"""Qwen2.5-Math's data step: a reward model picks the samples that the policy then imitates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reasonjax.data.stream import stream
from reasonjax.evaluation.judge import judge
from reasonjax.evaluation.statistics import majority
from reasonjax.loop import Experience, Method, Step
from reasonjax.loop.likelihood import imitate, likelihood_loss
from reasonjax.rollouts import Rollout
from reasonjax.scorers import Scorer
from reasonjax.tasks.task import Task

type Record = dict[str, Any]


def best_solutions(rollout: Rollout, task: Task, scorer: Scorer, keep: int) -> list[Record]:
    """For each problem, the `keep` best-scored distinct solutions that reach its answer.

    Where no answer is known, it is the one that wins a vote weighted by the scores.
    """
    records = []
    for prompt, group, scored, answers in zip(
        rollout.prompts, rollout.groups, rollout.score(scorer), _answers(rollout, task), strict=True
    ):
        scores, is_voted = [score.value for score in scored], group[0].verdict is None
        voted = weighted_vote(answers, scores) if is_voted else None
        best: dict[str, Record] = {}
        for at in np.argsort(np.negative(scores), kind="stable"):
            attempt = group[at]
            if attempt.correct or (voted is not None and answers[at] == voted):
                ids = {"prompt_ids": prompt, "completion_ids": attempt.completion.tokens.tolist()}
                if (given := attempt.completion.given) is not None:
                    ids["given"] = given.tolist()
                chosen = {"score": scores[at], "voted_answer": voted}
                best.setdefault(attempt.completion.text, attempt.record() | chosen | ids)
        records += list(best.values())[:keep]
    return records


def weighted_vote(answers: Sequence[str | None], scores: Sequence[float]) -> str | None:
    """Each answer counts sigmoid(score - mean score): a reward model's offset means nothing."""
    weights = (1 + np.tanh((np.array(scores) - np.mean(scores)) / 2)) / 2
    return answers[majority(answers, weights.tolist())]


def _answers(rollout: Rollout, task: Task) -> list[list[str | None]]:
    """What each sample of an unanswered problem says. Those of other problems need no reading.

    A checker reads an answer only against a reference, so another problem lends it one.
    """
    lent = next(problem.answer for problem in task.train if problem.answer is not None)
    problems = [replace(group[0].problem, answer=lent) for group in rollout.groups]
    unread = [[one.completion for one in group if not one.verdict] for group in rollout.groups]
    return [[verdict.answer for verdict in group] for group in judge(task, problems, unread)]


def imitation(solutions: Sequence[Record], *, batch_size: int, seed: int) -> Method:
    """SFT on `best_solutions`, as the ids that were sampled."""
    pairs = [(one["prompt_ids"], one["completion_ids"], one.get("given")) for one in solutions]
    pairs_at = stream(pairs, batch_size=batch_size, seed=seed)

    def collect(step: Step) -> Experience:
        return Experience([imitate(pairs_at(step.number))])

    return Method(collect, likelihood_loss)
