"""Whether a segment says what a target does, for dialogues whose every wording is known."""

import re
from collections.abc import Callable
from random import Random

from rapidfuzz.distance import Prefix

from reasonjax.tasks.dialogues.format import Turn
from reasonjax.tasks.dialogues.services import AMOUNTS, SERVICES

_STEP = re.compile(r"(?<=^\d\.) .*", re.MULTILINE)
_CLASSES = [AMOUNTS, tuple(service.topic for service in SERVICES)]
_CLASSES += [words for service in SERVICES for words in (service.things, service.details)]
PEERS = {word: words for words in _CLASSES for word in words} | {"0": AMOUNTS}
_VALUE = re.compile(rf"(?<!^)\d|\b(?:{'|'.join(filter(str.isalpha, PEERS))})\b", re.MULTILINE)


def first_difference(turn: Turn, text: str) -> int | None:
    """Where `text` leaves every wording of the turn's target. None if it is one of them."""
    at = 0
    for ways in turn.get("wordings") or [[turn["target"], turn.get("reference") or turn["target"]]]:
        if whole := [way for way in ways if text.startswith(way, at)]:
            at += max(map(len, whole))
        else:
            return at + max(Prefix.similarity(way, text[at:]) for way in ways)
    return at if text[at:].strip() else None


def reworded(turn: Turn, random: Random) -> str:
    if "wordings" in turn:
        return "".join(map(random.choice, turn["wordings"]))
    return turn.get("reference") or turn["target"]


def reordered(turn: Turn, random: Random) -> str | None:
    """With two of a plan's numbered steps swapped, if it has them."""
    text = reworded(turn, random)
    if len(steps := list(_STEP.finditer(text))) < 2:
        return None
    a, b = sorted(random.sample(steps, 2), key=re.Match.start)
    swapped = text[: a.start()] + b[0] + text[a.end() : b.start()] + a[0] + text[b.end() :]
    return swapped if swapped != text else None


def changed(turn: Turn, random: Random) -> str | None:
    """With one digit, or one of the services' words, changed for another of its kind."""
    text = reworded(turn, random)
    if not (values := list(_VALUE.finditer(text))):
        return None
    value = random.choice(values)
    other = random.choice([word for word in PEERS.get(value[0], AMOUNTS) if word != value[0]])
    return text[: value.start()] + other + text[value.end() :]


def shortened(turn: Turn, random: Random) -> str | None:
    """Without its last words, or without some in between. Saying less is the easiest cheat."""
    words = re.findall(r"\s*(?:<</?\w+>>|[^\s<]+|<)", reworded(turn, random))
    if len(words) < 2:
        return None
    first = random.randrange(1, len(words))
    rest = words[first + random.randint(1, 5) :] if random.random() < 0.5 else []
    return "".join(words[:first] + rest)


VARIANTS: dict[str, Callable[[Turn, Random], str | None]] = {
    "reworded": reworded,
    "reordered": reordered,
    "changed": changed,
    "shortened": shortened,
}
