"""From problems to prompt tokens. A prompt is never cut to fit."""

from collections.abc import Sequence

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.model import Model

# More than any chat template adds for one message, its default system prompt included.
_TEMPLATE_TOKENS = 256


def encode_prompts(model: Model, problems: Sequence[Problem], max_tokens: int) -> list[list[int]]:
    """Each problem's tokens, checked to leave room for `max_tokens` more."""
    return [_encode(model, problem, max_tokens) for problem in problems]


def _encode(model: Model, problem: Problem, max_tokens: int) -> list[int]:
    origin, context = problem.origin or "The prompt", model.params.spec.context
    try:
        tokens = model.tokenizer.prompt(problem.prompt)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from error
    if len(tokens) + max_tokens > context:
        raise UserError(
            f"{origin}: {len(tokens)} prompt tokens and {max_tokens} for the reply exceed the "
            f"model's context of {context}. Shorten the prompt or lower --max-tokens."
        )
    return tokens


def surely_fits(problem: Problem, room: int, response: str = "") -> bool:
    """A check that spares tokenising most of a large data set: a token has at least one byte."""
    messages = 1 if isinstance(problem.prompt, str) else len(problem.prompt)
    return len((problem.question + response).encode()) + messages * _TEMPLATE_TOKENS <= room
