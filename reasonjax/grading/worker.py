"""The worker's program: compare answers with math-verify, one line of JSON in and one out."""

import contextlib
import dataclasses
import json
import logging
import re
import resource
import signal
import sys
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

MAX_MEMORY = 2 * 2**30
MAX_FORM = 1_000

_LATEX = LatexExtractionConfig()
_LATEX_WITH_UNITS = dataclasses.replace(
    _LATEX, normalization_config=dataclasses.replace(_LATEX.normalization_config, units=False)
)
# math-verify drops a closing \text{...} as a unit, even "3 \text{ or maybe 4}".
_NOT_A_UNIT = re.compile(r"\\(?:text|mbox|mathrm).*(?<![\^{])\d")
# All that SymPy's parser compiles for its own needs: numbers, plain symbols and arithmetic.
_HARMLESS = re.compile(
    rb"from sympy import \*"
    rb"|(?:Integer \(\d+ \)|Float \('[-+\d.eE]+' \)|Symbol \('\w+' \)|(?:E|I|pi) |[-+*/() ])*+"
)


def compare(offered: list[str], reference: str) -> tuple[str, list[str]]:
    """The category, and the normal form of each offered answer.

    Different answers are one answer that is a list, so they are right only if the reference is.
    """
    expected, parsed = _parse(reference), [_parse(text) for text in offered]
    forms = [_normal_form(*pair) for pair in zip(parsed, offered, strict=True)]
    answer = parsed[0] if len(set(forms)) == 1 else _parse(", ".join(offered))
    if offered == [reference] or verify(expected, answer, timeout_seconds=None):
        return "correct", forms
    return "unparseable" if all(isinstance(item, str) for item in answer) else "wrong", forms


def _parse(text: str) -> list[Any]:
    """The SymPy expression, if `text` is one, and then the normalised text."""
    config = _LATEX_WITH_UNITS if _NOT_A_UNIT.search(text) else _LATEX
    latex = text.replace("\\$", "").replace("$", "")
    return parse(f"$${latex} $$", [config], extraction_mode="first_match", parsing_timeout=None)


def _normal_form(parsed: list[Any], text: str) -> str:
    # Text that is not maths has a form too. If it had one only when equal to the reference,
    # a vote would see the reference.
    try:
        value = parsed[0]
        if getattr(value, "is_Equality", False) and value.lhs.is_Symbol:
            value = value.rhs
        return str(value.doit())[:MAX_FORM]
    except Exception:  # SymPy raises many kinds
        return text


def _refuse_generated_code(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that keeps a response from being run as Python.

    math-verify turns \\text{...} into a symbol of that name. SymPy evaluates an infinite sum
    through `lambdify`, which pastes such names into source code and runs it.
    """
    if event != "compile":
        return
    caller, source = sys._getframe(1).f_globals.get("__name__", ""), arguments[0]
    if not caller.startswith("sympy") or caller == "sympy.polys.monomials":  # it sees no names
        return
    if not (isinstance(source, bytes) and _HARMLESS.fullmatch(source)):
        raise PermissionError("the grader compiles no text from an answer")


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()  # math-verify warns that its own timeouts are off
    with contextlib.suppress(ValueError):  # macOS has no such limit, or a lower one is set
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.addaudithook(_refuse_generated_code)
    # First use is slow, so it happens off the clock. It also shows that the libraries work.
    if compare(["\\frac{(x + 1)^2}{\\sqrt{4}}"], "0.5x^2 + x + 0.5")[0] != "correct":
        sys.exit("math-verify fails on a simple comparison. Reinstall it and SymPy.")
    print(json.dumps("ready"), file=replies, flush=True)
    for line in sys.stdin:  # ends when the parent does
        request = json.loads(line)
        # The parent kills a slow worker. If the parent is gone, this alarm does.
        signal.setitimer(signal.ITIMER_REAL, request["deadline"] + 1)
        try:
            reply = compare(request["offered"], request["reference"])
        except Exception:
            reply = "error", []
        print(json.dumps(reply), file=replies, flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    main()
