"""The format reward: 1 if every turn is one thought, with its calls inside, and then an answer."""

import re
from collections.abc import Sequence

from reasonjax.actions.action import ActionError
from reasonjax.actions.calls import read_call
from reasonjax.scorers import Attempt, Score
from reasonjax.text.markers import ACTION, ANY_MARKER, END_ACTION, END_THINK, THINK

_OTHER_THOUGHT = re.compile(r"(?<!<)</?think>")  # as Qwen3 writes them


def well_formed(attempts: Sequence[Attempt]) -> list[Score]:
    completions = [attempt.completion for attempt in attempts]
    return [
        Score(float(one.stop_reason != "length" and all(map(is_turn, one.turns or [(one.text,)]))))
        for one in completions
    ]


def is_turn(segments: Sequence[str]) -> bool:
    """`segments` are only what the model wrote, so any observation in them is its own invention."""
    calls = segments[:-1]
    text = _OTHER_THOUGHT.sub(r"<\g<0>>", "".join(segments))
    if ANY_MARKER.findall(text) != [THINK, *[ACTION, END_ACTION] * len(calls), END_THINK]:
        return False
    try:
        for segment in calls:
            read_call(segment)
    except ActionError:
        return False
    return text.lstrip().startswith(THINK) and bool(text.partition(END_THINK)[2].strip())
