"""Find what a response offers as its answer.

This runs in the caller's process, where nothing can interrupt it, so it must take linear time on
any text: a pattern that scans a response stops at its own next opening and never backtracks.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Literal

from reasonjax.grading.plain import read_number
from reasonjax.text.markers import split_thought

type Kind = Literal["maths", "choice", "words"]

MAX_RESPONSE = 1_000_000  # characters after the thinking
MAX_ANSWER = 1_000  # characters
MAX_CANDIDATES = 100  # that are read; two are enough to show that a response hedges

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{|\s++([^\s$]++))")
_BRACE = re.compile(r"\\.|[{}]")
_BLANK = re.compile(r"(?:\\phantom\{[^{}]*+\}|\\q?quad|\\[ ,;]|[\s?.~])*+")
_HASHES = re.compile(r"####(?<!#####)(?!#)\s*+([^\n#]*+)")
_HEADING = re.compile(r"[*\s]*+(?:\d++[.)]\s++\S|[^\W\d_]{2})")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
# A sentence runs on into "Or ...", so that a second guess counts as part of the first.
_SENTENCE = r"(?:[^\n.]|\.(?!\s)|\.(?= (?i:or)\b))*+"
_FIRST_SENTENCE = re.compile(_SENTENCE)
_PHRASES = (
    re.compile(rf"(?i:answer is\b|final answer\**:)[:*\s]*+({_SENTENCE})"),
    # Models also open their working with "Answer:", and working has equals signs.
    re.compile(rf"(?i:answer)\**:[*\s]*+(?![^\n=:]*+=)({_SENTENCE})"),
)

_VALUE = re.compile(
    r"""
    (?=[-$€£¥₹\\\d.])  # rules out most places quickly
    (?: \$\$[^$]++\$\$ | \$(?=\S)[^$\n]++(?<=\S)\$(?!\d)
    | \\\((?:[^\\]|\\(?![()]))*+\\\) | \\\[(?:[^\\]|\\(?![][]))*+\\\]
    | (?<![A-Za-z\d_.{^])(?:(?<!\))-)?(?:\\?[$€£¥₹]-?)?
      (?: \\[dt]?frac\{\d++\}\{\d++\}
        | (?:\d++[ ](?=\d++/\d))? (?:\d++(?:,\d{3}(?!\d))*+(?:\.\d++)?|\.\d++)
          (?:e-?\d++)? (?:[/^]\d++)*+ )
      (?:[ ]?\\?%)? )
    """,
    re.VERBOSE,
)
_QUANTITY = re.compile(r"\d|\\[a-z]")
_PROSE = re.compile(
    r"(?<![\w\\{])(?!sqrt|sin\b|cos\b|tan\b|log\b|exp\b)"
    r"(?:[^\W\d_]{3}|(?i:a[nst]|[bhw]e|i[fnst]|my|[nst]o|o[fr])\b|[A-Z]:)"
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox|boxed)\s*+\{([^{}]*+)\}")
_SPACING = re.compile(r"(?:\s|\\q?quad|\\[ ;\\])++")
_LIST_GAP = re.compile(r"(?:[\s,;/&*()]|\band\b)*+|[^\n\d]{0,40}\bor\b[^\n\d]{0,40}", re.I)

_LETTER = re.compile(r"(?<![\w'\\])(?:[A-HJ-Z]|I(?! (?!or |and )[a-z]))(?![\w'^+])")
_LABEL = re.compile(
    r"\(([A-Z])\)|^[* ]*+([A-Z])(?:[.):*]|[ \r]*+$)|\b(?:[Oo]ption|[Cc]hoice|is|or) ([A-Z])\b(?! )",
    re.MULTILINE,
)


def final_answer(solution: str) -> str | None:
    """The answer in a reference solution: after a closing `####`, or else in the last box."""
    _, hashes, rest = solution.rpartition("####")
    if hashes and "\n" not in rest.strip() and "\\boxed" not in rest:
        return rest.strip() or None
    start = max(solution.rfind("\\boxed"), solution.rfind("\\fbox"))
    return next(_boxes(solution[start:]), None) if start >= 0 else None


@lru_cache(maxsize=64)  # the samples of one problem come together
def read_reference(answer: str) -> tuple[Kind, str]:
    """What kind of answer a reference is, and its text in the form that `candidates` gives."""
    text = _trim(final_answer(answer) or answer)
    bare = _without_markup(text)
    if re.fullmatch(r"[A-Z]|\([A-Z]\)", bare):
        return "choice", bare.strip("()")
    # As maths, "east" would be a product of four symbols, and equal to "seat".
    if re.fullmatch(r"(?i:no)|[^\W\d_]{3}(?:[^\W\d_]|[ '-])*+", bare):
        return "words", bare.casefold()
    return "maths", text


def candidates(response: str, kind: Kind) -> list[str]:
    """Every answer that the response offers after its thinking, in order and without repeats.

    The clearest way of stating an answer that the response uses is the only one read: a box,
    `####` or an <answer> tag; then "the answer is"; then "Answer:"; then how the text ends.
    """
    text = split_thought(response).answer
    if not text or len(text) > MAX_RESPONSE:
        return []
    text = text.replace("\N{MINUS SIGN}", "-").strip()
    read_box, read_clause, read_unmarked = _READERS[kind]
    found = _read(_boxes(text), read_box) + _read(_marked(text), read_clause)
    for phrase in _PHRASES if "answer" in text.lower() else ():
        found = found or _read((match[1] for match in phrase.finditer(text)), read_clause)
    found = list(dict.fromkeys(found or read_unmarked(text)))[:MAX_CANDIDATES]
    return [] if any(len(answer) > MAX_ANSWER for answer in found) else found


def _read(statements: Iterator[str], read: Callable[[str], list[str]]) -> list[str]:
    distinct = islice(dict.fromkeys(statements), MAX_CANDIDATES)
    return [answer for statement in distinct for answer in read(_trim(statement)) if answer]


def _boxes(text: str) -> Iterator[str]:
    position = 0
    while box := _BOX.search(text, position):
        if box[1]:  # \boxed 5
            position = box.end()
            yield box[1]
            continue
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                break
        else:
            return
        position = brace.end()
        content = text[box.end() : brace.start()].strip()
        if not _BLANK.fullmatch(content):  # an empty box is quoted from the question
            yield content


def _marked(text: str) -> Iterator[str]:
    """What follows `####`, unless that is a Markdown heading, and what <answer> tags hold."""
    last_line = text.rfind("\n")
    for match in _HASHES.finditer(text):
        if match.end() > last_line or not _HEADING.match(match[1]):
            yield _FIRST_SENTENCE.findall(match[1])[0]
    yield from _TAGGED.findall(text)


def _trim(text: str) -> str:
    """Without the emphasis, full stop and maths delimiters around it."""
    text = text.strip().lstrip("*: ").rstrip("*. ")
    for opening, closing in (("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")):
        inner = text[len(opening) : -len(closing)]
        if text.startswith(opening) and text.endswith(closing) and closing not in inner:
            return inner.strip().rstrip(".")
    return text


def _without_markup(text: str) -> str:
    return " ".join(_TEXT.sub(r"\1", text).split()).strip("\"'*.!$ ")


def _listed(matches: Iterator[re.Match[str]], text: str) -> list[str]:
    """The first match and its neighbours in a list, such as "3, 4 or 5", in either direction."""
    run = list(islice(matches, 1))
    for match in islice(matches, MAX_CANDIDATES):
        gap = text[min(match.end(), run[-1].end()) : max(match.start(), run[-1].start())]
        if not _LIST_GAP.fullmatch(gap):
            break
        run.append(match)
    return [_trim(match[0]) for match in sorted(run, key=re.Match.start)]


def _maths_box(text: str) -> list[str]:
    if len(text) > MAX_ANSWER or read_number(text):
        return [text]
    # LaTeX would run "3 4" together into one value.
    parts = _SPACING.split(text)
    return parts if all(part.replace(".", "").isdigit() for part in parts) else [text]


def _is_formula(text: str) -> bool:
    if len(text) > MAX_ANSWER or "\\boxed" in text:
        return False
    return bool(re.search(r"\w", text)) and not _PROSE.search(_TEXT.sub("", text))


def _maths_clause(text: str) -> list[str]:
    if "\\boxed" in text:  # read already, as a box
        return []
    if _is_formula(text):
        return _maths_box(text)
    working = re.match(r"[-+*/\u00d7÷x$()\d., ]++=", text)
    return _listed(_VALUE.finditer(text, working.end() if working else 0), text)


def _maths_unmarked(text: str) -> list[str]:
    if "\n" not in text and _is_formula(whole := _trim(text)):
        return _maths_box(whole)
    # "5 is the value of $x$" answers 5.
    values = reversed(list(_VALUE.finditer(text)))
    return _listed((match for match in values if _QUANTITY.search(match[0])), text)


def _choice_clause(text: str) -> list[str]:
    text = _without_markup(text)
    if len(text.strip("()")) == 1:
        text = text.upper()
    return _listed(_LETTER.finditer(text), text)


def _choice_box(text: str) -> list[str]:
    return _choice_clause(text) or [text]


def _choice_unmarked(text: str) -> list[str]:
    if not re.search(r"[^\W\d_]{2}", re.sub(r"\b(?:or|and)\b", "", text)):  # letters alone
        return _choice_clause(text)
    return ["".join(groups) for groups in _LABEL.findall(text)]


def _words(text: str) -> list[str]:
    return [_without_markup(text).casefold()]


def _words_unmarked(text: str) -> list[str]:
    return _words(text) if text and "\n" not in text else []


# For each kind, how to read a box, a clause that states the answer, and text with neither.
_READERS = {
    "maths": (_maths_box, _maths_clause, _maths_unmarked),
    "choice": (_choice_box, _choice_clause, _choice_unmarked),
    "words": (_words, _words, _words_unmarked),
}
