"""Sampling pauses at an action call, adds the observation, and goes on (arXiv 2502.13475).

Only sampled text is ever searched for a call, so an observation or a user cannot make one.
"""

import dataclasses
import re

from reasonjax.actions.toolbox import Episode
from reasonjax.sampler.scripts import Reply, Script
from reasonjax.sampler.thinking import think
from reasonjax.sampler.types import Completion, Sampling, StopReason
from reasonjax.text.markers import ACTION, END_ACTION, split_thought

_CALL = re.compile(f"{ACTION}(?:(?!{ACTION}).)*?{END_ACTION}", re.DOTALL)
_NO_MORE = "Error: no more actions may be called in this turn. Answer now."


def converse(reply: Reply, episode: Episode, sampling: Sampling) -> Script[Completion]:
    """A turn for the prompt, and one for each later message. Each has `max_tokens` of its own."""
    turns: list[tuple[str, ...]] = []
    ends: list[int] = []
    for message in [None, *episode.messages]:
        if message is not None:
            closing = reply.tokenizer.ended(reply.tokens)[len(reply.tokens) :]
            reply.give(closing + reply.tokenizer.lenient.follow_up(message))
        turn = Turn(reply, episode)
        reason, thought = yield from think(reply, sampling, turn.write)
        turns.append(turn.segments())
        ends += [*turn.call_ends, len(reply.tokens)]
        if reason == "length":
            break
    # An observation, or a call's arguments, must not pass for the model's answer.
    said = without_calls("".join(turns[-1]))
    opened = reply.tokenizer.opens_thought
    outcome = episode.state() if episode.state else split_thought(said, opened=opened).answer
    return reply.completion(
        reason,
        thought_tokens=thought,
        turns=tuple(turns),
        segment_ends=tuple(ends),
        outcome=outcome,
    )


def without_calls(text: str) -> str:
    return _CALL.sub("", text)


class Turn:
    """One reply to one message."""

    def __init__(self, reply: Reply, episode: Episode) -> None:
        self._reply, self._episode = reply, episode
        self._start = len(reply.tokens)
        self._calls: list[str] = []
        self.call_ends: list[int] = []

    def segments(self) -> tuple[str, ...]:
        """What the model wrote before each observation, and after the last."""
        return *self._calls, self._reply.last_text(self._start)

    def write(self, sampling: Sampling, limit: int) -> Script[StopReason]:
        reply, end = self._reply, self._reply.sampled + limit
        pausing = dataclasses.replace(sampling, stop=(*sampling.stop, END_ACTION))
        while True:
            reason = yield from reply.draw(pausing, end - reply.sampled)
            segment = reply.text_from(self._start)
            if reason != "stop" or END_ACTION not in segment:
                return reason
            if len(self._calls) > self._episode.most_calls:  # it was told, and calls again
                return "length"
            is_spent = len(self._calls) == self._episode.most_calls
            observation = _NO_MORE if is_spent else self._episode.act(segment)
            text = observation if isinstance(observation, str) else (yield observation)
            # The rest of the turn must still fit the context.
            room = reply.room - min(end - reply.sampled, reply.room // 2)
            most = min(self._episode.observation_tokens, room)
            reply.give(reply.tokenizer.lenient.observation(text, most))
            self._calls.append(segment)
            self._start = len(reply.tokens)
            self.call_ends.append(self._start)
