"""Keeping training problems apart from held-out ones.

Two questions are *equal* if they differ only in case, spacing and the punctuation of prose. They
are *similar* if they share 13 words in a row, and their longest common subsequence of words is
over 0.6 of the shorter one (after the Qwen2.5-Math report). Wording that many problems have in
common, such as an instruction, is left out before they are compared for similarity.
"""

import hashlib
import heapq
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from reasonjax.data.problem import Problem

RUN = 13
SUBSEQUENCE = 0.6
_PHRASE = 5  # words in the pieces by which common wording is found
_MAX_WORDS = 10_000  # of a question are compared, since a subsequence takes quadratic time
_HOLDERS = 8  # held-out problems remembered for one run of words, which bounds the work

_TOKEN = re.compile(r"\w+(?:[.,]\d+)*|(?<=\d)!|\.\d+|[^\w\s.,?!:;'\"$\u2018\u2019\u201c\u201d]")
_WORD = re.compile(r"\w+")

type Words = list[str]


def fingerprint(problem: Problem) -> bytes:
    """The same for equal questions, in every process."""
    normal = " ".join(_TOKEN.findall(_asked(problem)))
    return hashlib.blake2b(normal.encode(), digest_size=12).digest()


def set_aside(problems: Sequence[Problem], count: int) -> tuple[list[Problem], list[Problem]]:
    """The rest, and the `count` distinct questions (a fifth at most) with the least fingerprints.

    Copies of those questions stay in the rest, for `separate` to remove and report.
    """
    first: dict[bytes, int] = {}
    for index, problem in enumerate(problems):
        first.setdefault(fingerprint(problem), index)
    chosen = [first[key] for key in heapq.nsmallest(min(count, len(first) // 5), first)]
    taken = set(chosen)
    return [p for i, p in enumerate(problems) if i not in taken], [problems[i] for i in chosen]


def separate(
    train: Sequence[Problem], held_out: Sequence[Problem], *, similar: bool
) -> tuple[list[Problem], list[str]]:
    """The training problems that overlap no held-out one, and notes on the others."""
    if not train or not held_out:
        return list(train), []
    equal = {fingerprint(problem): problem for problem in held_out}
    find_similar = _similarity_search(held_out, train) if similar else lambda _: None
    kept = []
    removed: dict[str, list[tuple[Problem, Problem]]] = {"equal": [], "similar": []}
    for problem in train:
        if match := equal.get(fingerprint(problem)):
            removed["equal"].append((problem, match))
        elif match := find_similar(problem):
            removed["similar"].append((problem, match))
        else:
            kept.append(problem)
    notes = [
        f"Removed {len(pairs):,} of {len(train):,} training problems as {kind} to a held-out one. "
        f"The first is {pairs[0][0].origin}, which matches {pairs[0][1].origin}."
        + (" --overlap equal keeps them." if kind == "similar" else "")
        for kind, pairs in removed.items()
        if pairs
    ]
    return kept, notes


def common_subsequence(a: Words, b: Words) -> int:
    """The length of the longest, with a row of the usual table held in the bits of one integer."""
    places: dict[str, int] = {}
    for i, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << i
    row = full = (1 << len(a)) - 1  # a 0 where the row's value goes up
    for word in b:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & full
    return len(a) - row.bit_count()


def _similarity_search(
    held_out: Sequence[Problem], train: Sequence[Problem]
) -> Callable[[Problem], Problem | None]:
    # Many copies of one held-out problem in training are no common wording: hence the high bar.
    common = _common_phrases(held_out, share=0.05) | _common_phrases(train, share=0.5)
    texts = [_without(common, _words(problem)) for problem in held_out]
    holders: dict[int, tuple[int, ...]] = {}
    for index, words in enumerate(texts):
        for run in set(_runs(words, RUN)):
            holders[run] = (*holders.get(run, ()), index)[:_HOLDERS]

    def find(problem: Problem) -> Problem | None:
        words = _without(common, _words(problem))
        shared = holders.keys() & _runs(words, RUN)
        for index in sorted({index for run in shared for index in holders[run]}):
            other = texts[index]
            if common_subsequence(words, other) > SUBSEQUENCE * min(len(words), len(other)):
                return held_out[index]
        return None

    return find


def _common_phrases(problems: Sequence[Problem], share: float) -> set[int]:
    """Phrases in over `share` of a sample's distinct questions, and in at least four."""
    sample = {tuple(_words(problem)) for problem in problems[:: 1 + len(problems) // 2000]}
    counts = Counter(phrase for words in sample for phrase in set(_runs(words, _PHRASE)))
    return {phrase for phrase, count in counts.items() if count > max(3, share * len(sample))}


def _without(common: set[int], words: Words) -> Words:
    if not common or common.isdisjoint(_runs(words, _PHRASE)):
        return words
    keep = bytearray([1]) * len(words)
    for start, phrase in enumerate(_runs(words, _PHRASE)):
        if phrase in common:
            keep[start : start + _PHRASE] = bytes(_PHRASE)
    return [word for word, kept in zip(words, keep, strict=True) if kept]


def _runs(words: Sequence[str], length: int) -> Iterator[int]:
    return map(hash, zip(*[words[start:] for start in range(length)], strict=False))


def _words(problem: Problem) -> Words:
    return _WORD.findall(_asked(problem))[:_MAX_WORDS]


def _asked(problem: Problem) -> str:
    text = problem.prompt
    if not isinstance(text, str):
        text = " ".join(message["content"] for message in text if message["role"] != "system")
    return unicodedata.normalize("NFKC", text).casefold()
