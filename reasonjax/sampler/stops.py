"""End ids and stop strings as one automaton over tokens, which the decode loop looks up."""

import functools
import string
from collections.abc import Sequence

import numpy as np

from reasonjax.batch import power_of_two
from reasonjax.sampler.types import Completion, Sampling, StopReason
from reasonjax.text.tokenizer import Tokenizer

# Lower states are prefixes of stop strings, 0 being the empty one.
STOPPED, ENDED = 254, 255
_STOP_REASONS: dict[int, StopReason] = {ENDED: "end", STOPPED: "stop"}
_MIN_TABLE_ROWS = 128  # enough for a thinking budget and actions together


class StopTable:
    """The automata of an engine's requests, end to end in a table whose shape seldom changes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._offsets: dict[tuple[str, ...] | None, int] = {}
        self._row_count = 0
        self.transitions = np.zeros((0, tokenizer.words), np.uint8)  # replaced when it changes

    def get_offset(self, sampling: Sampling) -> int:
        """Return the row of the first state of `sampling`'s automaton, which is added if new."""
        stop = None if sampling.line else sampling.stop
        if stop not in self._offsets:
            tokenizer, start = self._tokenizer, self._row_count
            rows = line_automaton(tokenizer) if stop is None else automaton(tokenizer, stop)
            self._offsets[stop], self._row_count = start, start + len(rows)
            capacity = power_of_two(self._row_count, _MIN_TABLE_ROWS)
            table = np.zeros((capacity, tokenizer.words), np.uint8)
            table[:start], table[start : self._row_count] = self.transitions[:start], rows
            self.transitions = table
        return self._offsets[stop]


def build_completion(
    tokenizer: Tokenizer,
    tokens: list[int],
    logprobs: Sequence[float] | np.ndarray,
    stop_state: int,
    sampling: Sampling,
) -> Completion:
    """Return a finished sample, whose automaton is in `stop_state`."""
    text = cut(tokenizer.decode(tokens), sampling.stop)
    reason = _STOP_REASONS.get(stop_state, "length")
    return Completion(np.array(tokens, np.int32), np.array(logprobs, np.float32), text, reason)


@functools.lru_cache(maxsize=8)
def automaton(tokenizer: Tokenizer, stop: tuple[str, ...]) -> np.ndarray:
    """`table[state, token]` is the next state, however a stop string is split into tokens."""
    table = np.zeros((1, tokenizer.words), np.uint8)
    if stop:
        stops = [text.encode() for text in stop]
        prefixes = sorted({one[:size] for one in stops for size in range(len(one))}, key=len)
        table = _over_tokens(_over_bytes(stops, prefixes), len(prefixes), tokenizer.token_bytes())
    table[:, list(tokenizer.end_ids)] = ENDED
    return table


@functools.lru_cache(maxsize=2)
def line_automaton(tokenizer: Tokenizer) -> np.ndarray:
    """It stops at the end of the first line that is not blank. In state 1, that line has begun."""
    after_byte = np.ones((256, 256), np.uint8)
    after_byte[0, list(string.whitespace.encode())] = 0
    after_byte[1, ord("\n")] = after_byte[STOPPED] = STOPPED
    table = _over_tokens(after_byte, 2, tokenizer.token_bytes())
    table[:, list(tokenizer.end_ids)] = ENDED
    return table


def _over_tokens(after_byte: np.ndarray, states: int, pieces: list[bytes]) -> np.ndarray:
    sizes = np.array([len(piece) for piece in pieces])
    starts, spelled = np.cumsum(sizes) - sizes, np.frombuffer(b"".join(pieces), np.uint8)
    table = np.repeat(np.arange(states, dtype=np.uint8)[:, None], len(pieces), axis=1)
    for offset in range(sizes.max()):
        longer = np.flatnonzero(sizes > offset)
        table[:, longer] = after_byte[table[:, longer], spelled[starts[longer] + offset]]
    return table


def _over_bytes(stops: list[bytes], prefixes: list[bytes]) -> np.ndarray:
    table = np.zeros((256, 256), np.uint8)
    table[STOPPED] = STOPPED
    for state, prefix in enumerate(prefixes):
        for byte in set(b"".join(stops)):
            text = prefix + bytes([byte])
            longest = max(at for at, start in enumerate(prefixes) if text.endswith(start))
            table[state, byte] = STOPPED if text.endswith(tuple(stops)) else longest
    return table


def cut(text: str, stop: tuple[str, ...]) -> str:
    """The text before the first stop string."""
    return text[: min((text.index(one) for one in stop if one in text), default=len(text))]
