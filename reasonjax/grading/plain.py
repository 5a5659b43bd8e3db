"""Plain numbers, read and compared exactly, with no need for computer algebra."""

import re
from dataclasses import dataclass
from decimal import Context, Inexact
from fractions import Fraction

# Ways to write the separator of thousands, and markup that does not change a number.
_SEPARATOR = re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[ \u00a0\u202f])(?=\d{3}(?![\d/]))")
_DECORATION = re.compile(r"\\?[$€£¥₹]|\\[!,; ]|\^\{?\\circ\}?|°")
_NUMBER = re.compile(
    r"""
    (?:[a-z]\s*+=\s*+ | [-+*/\u00d7÷x()\d., ]++=\s*+)?        # "x = ", or the sum that leads to it
    (?P<sign>[-+]?)\s*+
    (?: (?P<decimal>(?:[1-9]\d{0,2}(?:,\d{3})++|\d++)(?:\.\d++)?(?:[eE][-+]?\d\d?)? | \.\d++)
      | (?:(?P<whole>\d++)\s*+)?
        (?: (?P<top>\d++)\s*+/\s*+(?P<bottom>\d++)
          | \\[dt]?frac\s*+(?P<upper>\{\d++\}|\d)\s*+(?P<lower>\{\d++\}|\d) ) )
    (?P<percent>\s*+(?:\\?%|percent))?
    (?: \s*+\\(?:text|mbox|mathrm(?!\{[ei]\}))\{[a-zA-Z ./]*+\}(?:\^\d)?   # a unit
      | (?:\s++[a-z]{3,}+)++ )?
    """,
    re.VERBOSE | re.ASCII,
)
# What math-verify also reads past: a change of font, and any unit, such as "km/h" or "m^2".
_FONT = re.compile(r"\\(?:text[a-z]*+|math[a-z]++|mbox|boxed)\s*+\{([^{}]*+)\}|\\displaystyle|~")
_UNIT = re.compile(r"(?<![\\A-Za-z])[A-Za-z][A-Za-z ./]*+(?:\^\{?\d\}?)?\s*+$")
_INNER_SIGN = re.compile(r"(\\[dt]?frac\s*+\{)\s*+-")
_POWER_OF_TEN = re.compile(r"(?<=\d)\s*+(?:\\times|\\cdot|\u00d7)\s*+10\^\{?(-?\d++)\}?")


@dataclass(frozen=True)
class Number:
    value: Fraction
    percent: bool
    rounded: bool  # written with a decimal point, so perhaps an approximation
    division: bool = False  # a whole number written as a fraction, such as 84/2

    def __str__(self) -> str:
        """One spelling for each value: a decimal where that is exact, or else a fraction."""
        if self.value.denominator == 1:
            return str(self.value.numerator)
        exact = Context(prec=50, traps=[Inexact])
        try:
            return f"{exact.divide(self.value.numerator, self.value.denominator):f}"
        except Inexact:
            return str(self.value)

    def matches(self, other: "Number") -> bool:
        """50% matches both 50 and 0.5. A decimal matches what it gives to six places."""
        pairs = [(self.value, other.value)]
        if self.percent != other.percent:
            pairs.append((self.value / 100**self.percent, other.value / 100**other.percent))
        if not (self.rounded or other.rounded):
            return any(a == b for a, b in pairs)
        # The relative bound keeps small numbers apart, such as 0.0000001 and 0.
        return any(abs(a - b) <= min(Fraction(5, 10**7), abs(b) / 10**5) for a, b in pairs)


def read_number(text: str) -> Number | None:
    """The number that the whole of `text` spells, such as "-$1,234.50" or "\\frac{1}{2} cup"."""
    if text.isascii() and text.isdigit():  # most answers
        return Number(Fraction(int(text)), percent=False, rounded=False)
    match = _NUMBER.fullmatch(_DECORATION.sub("", _SEPARATOR.sub(",", text)).strip())
    if not match:
        return None
    if match["decimal"]:
        value = Fraction(match["decimal"].replace(",", ""))
    else:
        top = int((match["top"] or match["upper"]).strip("{}"))
        bottom = int((match["bottom"] or match["lower"]).strip("{}"))
        if bottom == 0:
            return None
        value = int(match["whole"] or 0) + Fraction(top, bottom)
    rounded = "." in (match["decimal"] or "")
    division = not match["decimal"] and value.denominator == 1
    signed = -value if match["sign"] == "-" else value
    return Number(signed, bool(match["percent"]), rounded, division)


def worked_out(text: str) -> Number | None:
    """The number in which `text` ends, unless arithmetic is left to do, as in 12+34 or 84/2."""
    number = read_number(text)
    if number is None:
        result = _UNIT.sub("", _FONT.sub(r" \1", text).rpartition("=")[2])
        number = read_number(_POWER_OF_TEN.sub(r"e\1", _INNER_SIGN.sub(r"-\1", result)))
    return None if number is None or number.division else number
