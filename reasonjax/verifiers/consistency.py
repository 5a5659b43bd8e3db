"""A two-way head that says whether two texts agree, and the reward made from it (arXiv 2502.13475).

consistency = product over a dialogue's segments of P(the sample's agrees with the target)
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reasonjax.batch import Example
from reasonjax.errors import UserError
from reasonjax.forward import read
from reasonjax.model import Model, with_heads
from reasonjax.nn.transformer import head_scores
from reasonjax.scorers import Attempt, Score, Scorer
from reasonjax.tasks.dialogues.format import Turn, by_message, is_dialogue
from reasonjax.text.tokenizer import Tokenizer

ROLE = "consistency"
FRAME = (
    'Do the two sentences agree? Answer yes or no.\n## sentence 1 ##\n"',
    '"\n## sentence 2 ##\n"',
    '"\nAnswer:',
)


@dataclass(frozen=True)
class Pair:
    target: str
    text: str
    agrees: bool
    difference: int | None = None  # where in `text` they first part, if the labeller says


def with_head(model: Model) -> Model:
    if model.role == ROLE:
        return model
    return with_heads(model, {"score": np.zeros((2, model.params.spec.width))}, ROLE)


def encode(tokenizer: Tokenizer, target: str, text: str) -> tuple[np.ndarray, slice]:
    """The ids, and where those of `text` lie. The head is read at the last, wherever quotes end."""
    more = tokenizer.lenient.more
    before = tokenizer.lenient.document(FRAME[0], ends=False) + more(target) + more(FRAME[1])
    own = more(text)
    return np.array(before + own + more(FRAME[2]), np.int32), slice(len(before), len(before + own))


def agreement(model: Model, pairs: Sequence[tuple[str, str]]) -> list[float]:
    """P(they agree), for each target and text. What is too long to read gets 0."""
    encoded = {pair: encode(model.tokenizer, *pair)[0] for pair in dict.fromkeys(pairs)}
    fitting = {pair: ids for pair, ids in encoded.items() if len(ids) <= model.params.spec.context}
    examples = [Example(ids, np.array([len(ids) - 1]), {}) for ids in fitting.values()]
    margins = (float(no - yes) for [(yes, no)] in read(model, examples, head_scores))
    chances = {
        pair: math.exp(-np.logaddexp(0, m)) for pair, m in zip(fitting, margins, strict=True)
    }
    return [chances.get(pair, 0.0) for pair in pairs]


def aligned(attempt: Attempt) -> list[tuple[Turn | None, str | None]]:
    """Each recorded turn with the sample's segment in its place. Either may be missing."""
    problem, completion = attempt.problem, attempt.completion
    if is_dialogue(problem.columns):
        messages = itertools.zip_longest(by_message(problem), completion.turns, fillvalue=())
        return [pair for own in messages for pair in itertools.zip_longest(*own)]
    if not (target := problem.solution or problem.answer):
        raise UserError(f"{problem.origin} has no solution for a reply to be consistent with.")
    return [({"target": target}, completion.text)]


def consistency_scorer(model: Model) -> Scorer:
    """A dialogue with a segment too many or too few scores 0."""

    def score(attempts: Sequence[Attempt]) -> list[Score]:
        every = list(map(aligned, attempts))
        pairs = [(t["target"], text) for own in every for t, text in own if t and text is not None]
        chances, scores = iter(agreement(model, pairs)), []
        for own in every:
            written = [next(chances) if turn else 0.0 for turn, text in own if text is not None]
            scores.append(
                Score(math.prod(written) * (len(written) == len(own)), segments=tuple(written))
            )
        return scores

    return score
