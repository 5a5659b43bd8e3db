"""The markers around a thought, an action call and an observation."""

import re
from typing import NamedTuple

THINK, END_THINK = "<<think>>", "<</think>>"
ACTION, END_ACTION = "<<action>>", "<</action>>"
OBSERVATION, END_OBSERVATION = "<<observation>>", "<</observation>>"
MARKERS = (THINK, END_THINK, ACTION, END_ACTION, OBSERVATION, END_OBSERVATION)
# A reply may hold these. Only the runtime writes an observation.
IN_REPLIES = {THINK, END_THINK, ACTION, END_ACTION, "<think>", "</think>"}

ANY_MARKER = re.compile("|".join(MARKERS))
_OPEN, _CLOSE = re.compile(r"<<think>>|<think>"), re.compile(r"<</think>>|</think>")


class Parts(NamedTuple):
    thinking: str
    answer: str


def split_thought(text: str, *, opened: bool = False) -> Parts:
    """A reply's thinking and its answer. A thought that never closes leaves no answer.

    `opened` says that the prompt has already opened a thought, as R1-Distill's template does.
    """
    *closed, rest = _CLOSE.split(text)
    if not closed and not opened and not _OPEN.search(text):
        return Parts("", text)
    is_open = not closed or _OPEN.search(rest)
    thinking = "\n".join([*closed, rest] if is_open else closed)
    return Parts(_OPEN.sub("", thinking).strip(), "" if is_open else rest.strip())


def without_thought_markers(text: str) -> str:
    return _CLOSE.sub("", _OPEN.sub("", text))
