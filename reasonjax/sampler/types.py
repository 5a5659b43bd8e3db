"""What the sampler is asked for, and what it gives back."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from reasonjax.config import require_at_least
from reasonjax.errors import UserError

type StopReason = Literal["end", "stop", "length"]

_MARKER_TOKENS = 20  # a thought's markers, even if they are spelled a byte at a time
MAX_STOP_BYTES = 250  # the automaton's states fit in a byte


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every word
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    line: bool = False  # end with the first line that is not blank, and not at `stop`
    think_budget: int | None = None  # tokens of thought; `max_tokens` then limits the answer alone
    think_minimum: int = 0

    def __post_init__(self) -> None:
        require_at_least(self, max_tokens=1, temperature=0, top_k=0, think_minimum=0)
        require_at_least(self, think_budget=self.think_minimum)
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p is {self.top_p}; it must be above 0 and at most 1.")
        if "" in self.stop or len("".join(self.stop).encode()) > MAX_STOP_BYTES:
            raise UserError(f"Stop strings must be non-empty, and {MAX_STOP_BYTES} bytes in all.")

    @property
    def thought_limit(self) -> int | None:
        """None leaves thinking to the model. A minimum alone allows `max_tokens` beyond it."""
        if self.think_budget is None and self.think_minimum:
            return self.think_minimum + self.max_tokens
        return self.think_budget

    @property
    def room(self) -> int:
        """The positions that a reply may need."""
        limit = self.thought_limit
        return self.max_tokens + (0 if limit is None else limit + _MARKER_TOKENS)


@dataclass(frozen=True)
class Completion:
    tokens: np.ndarray  # through the end token, or the token that completes a stop string
    logprobs: np.ndarray  # at the temperature (1 if greedy), before top-k and top-p
    text: str  # without the end token or the stop string
    stop_reason: StopReason
    # For each token, whether it was put there and not sampled: a forced marker, an observation or
    # a user's later message. Such a token has no log-prob, and no gradient. None if none was.
    given: np.ndarray | None = None
    thought_tokens: int | None = None  # under a budget
    turns: tuple[tuple[str, ...], ...] = ()  # with actions: what it wrote between observations
    segment_ends: tuple[int, ...] = ()  # how many tokens reach through each of those
    outcome: str | None = None  # what is graded, if not the answer in `text`

    @property
    def sampled(self) -> int:
        """How many of the tokens are the model's own."""
        return len(self.tokens) - (0 if self.given is None else int(self.given.sum()))
