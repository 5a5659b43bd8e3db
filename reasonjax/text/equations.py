"""The arithmetic that a solution writes down, such as 48/2 = 24, and whether it holds.

What cannot be read with certainty is left out, so that algebra and prose never count as wrong.
"""

import re
from collections.abc import Iterator
from fractions import Fraction

from reasonjax.text.arithmetic import value

_LONGEST = 200  # characters of an equation, which bounds both its nesting and its numbers
_ANNOTATION = re.compile(r"<<([^<>\n]*+)>>")  # GSM8K's calls to a calculator
_TIMES = re.compile(r"\u00d7|\\times|\\cdot|(?<=[\d)]) ?x ?(?=[\d($])")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_RUN = re.compile(r"(?:[\d ()+\-*/=]|\.(?=\d))++", re.ASCII)
# What may stand around a whole equation. Anything else may be part of it, as in "50% of 8 + 2".
_BEFORE = re.compile(r"(?:\A|[\n:,.]|\b(?:is|are|was|were|has|have|had|so|then|and))\Z", re.I)
_AFTER = re.compile(r"\Z|[\n.,;]|(?<= )(?!(?:R|r|remainder|percent)\b)[^\W\d_]{2}")


def equations(text: str) -> tuple[str, ...]:
    """Each equation between plain numbers, without spaces: only the <<marked>> ones, if any are."""
    text = "\n".join(_ANNOTATION.findall(text)) or text
    text = _THOUSANDS.sub("", _TIMES.sub("*", text)).replace("÷", "/").replace("$", "")
    return tuple(run.replace(" ", "") for run in _whole_runs(text) if _is_equation(run))


def holds(equation: str) -> bool:
    """Of one of `equations`. A side with decimals may be rounded or cut after its last one."""
    sides = equation.split("=")
    written = (re.fullmatch(r"-?\d*\.(\d+)", side) for side in sides)
    places = [len(match[1]) for match in written if match]
    try:
        values = list(map(value, sides))
    except ZeroDivisionError:
        return False
    gap = max(values) - min(values)
    # A calculator's 16 digits end in rounding errors.
    return gap < Fraction(1, 10 ** min(*places, 9)) if places else gap == 0


def _whole_runs(text: str) -> Iterator[str]:
    for run in _RUN.finditer(text):
        start, end = run.span()
        if _BEFORE.search(text[max(start - 8, 0) : start]) and _AFTER.match(text, end):
            yield run[0]


def _is_equation(run: str) -> bool:
    sides = run.split("=")
    computes = re.search(r"[\d)] *[-+*/]", run)  # "60 = 1" changes a unit
    goes_on = run.lstrip().startswith("-")  # from words, or it is a list's bullet
    if "**" in run or "//" in run:  # in prose, more likely bold type than a power
        return False
    if len(sides) < 2 or len(run) > _LONGEST or not computes or goes_on:
        return False
    try:
        for side in sides:
            value(side)
    except ZeroDivisionError:
        return True
    except ValueError:
        return False
    return True
