"""The host's record of one sequence in the engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from reasonjax.sampler.types import Sampling


class RequestSeed(NamedTuple):
    """Token t of a sample is drawn with `fold_in(fold_in(key, stream), t)`."""

    key_data: tuple[int, ...]
    stream: int


@dataclass(eq=False, slots=True)
class SequenceState:
    """A sample that is being generated or, with `state_positions`, a sequence that is only read.

    Prefill computes all of a sample's tokens but the last, which the next decode step is fed. The
    samples of a group are therefore independent sequences whose whole prefix is cached.
    """

    tokens: list[int]  # the prompt, then the generated tokens
    max_tokens: int = 0  # to generate
    sampling: Sampling = field(default_factory=Sampling)
    seed: RequestSeed = RequestSeed((0, 0), 0)  # noqa: RUF009
    stop_offset: int = 0  # the first row of its automaton in the stop table
    state_positions: tuple[int, ...] = ()  # ascending positions whose hidden states are returned
    request_id: int = 0
    sample_index: int = 0

    logprobs: list[float] = field(default_factory=list)  # one for each generated token
    stop_state: int = 0
    replica: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def remaining_tokens(self) -> int:
        return self.max_tokens - len(self.logprobs)

    @property
    def prefill_length(self) -> int:
        """How many tokens have keys and values between engine steps."""
        return len(self.tokens) - (not self.state_positions)

    @property
    def reusable_length(self) -> int:
        """How many tokens may come from the prefix cache, which holds no hidden states."""
        return self.state_positions[0] if self.state_positions else self.prefill_length


class PrefillSpan(NamedTuple):
    """Positions `start` to `end`, exclusive, of a sequence."""

    sequence: SequenceState
    start: int
    end: int


class PageCopy(NamedTuple):
    source: int
    destination: int
