"""Replies that are sampled in pieces, with tokens inserted between the pieces.

A script is a coroutine that writes one reply. It yields what it needs next, which is a `Draw` or a
function that waits for a tool's text, and is sent the result. `run_coroutines` runs many at once.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from reasonjax.model import Model
from reasonjax.sampler.stops import cut
from reasonjax.sampler.types import Completion, Sampling, StopReason


class Draw(NamedTuple):
    """A request to continue `tokens` by at most `limit` more."""

    tokens: tuple[int, ...]
    sampling: Sampling
    limit: int


type Script[T] = Generator[Draw | Callable[[], str], Any, T]


class Reply:
    """Tokens after a prompt, each either sampled or given."""

    def __init__(self, model: Model, prompt: Sequence[int]) -> None:
        self.tokenizer, self.prompt = model.tokenizer, tuple(prompt)
        self.tokens: list[int] = []
        self.sampled = 0
        self._logprobs: list[float] = []
        self._given: list[bool] = []
        self._context = model.params.spec.context
        self._last_draw: tuple[int, tuple[str, ...]] = 0, ()  # where it began, and its stops

    @property
    def room(self) -> int:
        return self._context - len(self.prompt) - len(self.tokens)

    def give(self, tokens: Sequence[int]) -> None:
        """As many as the context has room for. The next draw then ends the reply."""
        tokens = tokens[: self.room]
        self.tokens += tokens
        self._logprobs += [0.0] * len(tokens)
        self._given += [True] * len(tokens)

    def draw(self, sampling: Sampling, limit: int) -> Script[StopReason]:
        self._last_draw = len(self.tokens), sampling.stop
        if (limit := min(limit, self.room)) < 1:
            return "length"
        piece: Completion = yield Draw((*self.prompt, *self.tokens), sampling, limit)
        self.tokens += piece.tokens.tolist()
        self._logprobs += piece.logprobs.tolist()
        self._given += [False] * len(piece.tokens)
        self.sampled += len(piece.tokens)
        return piece.stop_reason

    def take_back(self, count: int) -> None:
        """Forget the last sampled tokens."""
        del self.tokens[-count:], self._logprobs[-count:], self._given[-count:]
        self.sampled -= count

    def text_from(self, start: int) -> str:
        pieces = self.tokenizer.token_bytes()
        return b"".join(pieces[token] for token in self.tokens[start:]).decode(errors="replace")

    def last_text(self, start: int) -> str:
        """From `start` to the end, without the stop string that ended the last draw."""
        began, stops = self._last_draw
        text, last = self.text_from(start), self.text_from(max(began, start))
        return text[: len(text) - len(last) + len(cut(last, stops))]

    def completion(self, reason: StopReason, **details: Any) -> Completion:
        text, dropped = (
            self.tokenizer.decode(self.tokens),
            len(self.text_from(0)) - len(self.last_text(0)),
        )
        text = text[: max(len(text) - dropped, 0)]
        tokens, logprobs = np.array(self.tokens, np.int32), np.array(self._logprobs, np.float32)
        return Completion(tokens, logprobs, text, reason, np.array(self._given, bool), **details)
