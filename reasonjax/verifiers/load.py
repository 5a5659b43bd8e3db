"""Any trained verifier as a scorer. The model's role says how to read it."""

from collections.abc import Callable, Sequence

from reasonjax.data.step_labels import LabelledSolution
from reasonjax.model import Model, require_verifier
from reasonjax.scorers import Attempt, Score, Scorer
from reasonjax.verifiers.consistency import agreement, consistency_scorer
from reasonjax.verifiers.critic import critic_scores
from reasonjax.verifiers.generative import Reading, genrm_scores
from reasonjax.verifiers.heads import Reduction, encode, score_replies, score_solutions
from reasonjax.verifiers.judge import judge_scorer, pairwise_scorer
from reasonjax.verifiers.labelling import by_answer

JUDGES = {"judge": judge_scorer, "pairwise-judge": pairwise_scorer}
_REQUEST_TOKENS = 32  # for a generative verifier's instruction, question and verdict


def split_judge(name: str) -> tuple[str | None, str]:
    """The kind of judge that KIND:MODEL asks an untrained model to be, if any; and the model."""
    kind, _, model = name.partition(":")
    return (kind, model) if kind in JUDGES else (None, name)


def open_verifier(
    name: str, load: Callable[[str], Model], reduction: Reduction
) -> tuple[Model, Scorer]:
    kind, name = split_judge(name)
    model = load(name)
    return model, JUDGES[kind](model) if kind else load_scorer(model, reduction=reduction)


def load_scorer(model: Model, *, reduction: Reduction = "product") -> Scorer:
    """`reduction` is how a PRM's step scores become one."""

    def of_steps(attempts: Sequence[Attempt]) -> list[Score]:
        return score_written(model, [by_answer(attempt) for attempt in attempts], reduction)

    def of_replies(attempts: Sequence[Attempt]) -> list[Score]:
        replies = [
            (one.problem, one.completion.text, one.completion.stop_reason != "length")
            for one in attempts
        ]
        return score_replies(model, replies)

    require_verifier(model.name, model.role)
    if model.role == "consistency":
        return consistency_scorer(model)
    return of_replies if model.role == "preference" else of_steps


def can_read(model: Model, solution: LabelledSolution) -> bool:
    """Whether a head, or a generative verifier with its critique, has room for the solution."""
    reply = Reading.of(model).tokens + _REQUEST_TOKENS if model.role.startswith("genrm") else 0
    return len(encode(model.tokenizer, solution)[0]) + reply <= model.params.spec.context


def score_written(
    model: Model, solutions: Sequence[LabelledSolution], reduction: Reduction = "product"
) -> list[Score]:
    """Any verifier's scores for steps that are given, and may hold line ends."""
    match model.role.partition(":")[0]:
        case "genrm":
            return genrm_scores(model, solutions)
        case "critic":
            return critic_scores(model, solutions)
        case "consistency":
            pairs = [(one.problem.question, one.text) for one in solutions]
            return list(map(Score, agreement(model, pairs)))
    return score_solutions(model, solutions, reduction)
