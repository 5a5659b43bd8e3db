"""Grade what is plain in this process, and send the rest to math-verify's workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reasonjax.errors import UserError
from reasonjax.grading.extract import MAX_ANSWER, candidates, read_reference
from reasonjax.grading.plain import read_number, worked_out
from reasonjax.grading.pool import Comparison, compare_all


@dataclass(frozen=True)
class Grade:
    category: str  # "correct", "wrong", "unevaluated", "unparseable", "timeout" or "error"
    answer: str | None = None  # the response's answer, normalised so that equal ones vote together

    @property
    def correct(self) -> bool:
        return self.category == "correct"


def grade(
    responses: Sequence[str], answers: Sequence[str], *, deadline: float = 5.0
) -> list[Grade]:
    """Grade each response against its reference answer, allowing `deadline` seconds for each.

    A reference is a final answer, or a solution that ends in one. Any thread may call this.
    """
    if len(responses) != len(answers):
        raise UserError(f"{len(responses)} responses need as many answers, not {len(answers)}.")
    if not 0 < deadline < math.inf:
        raise UserError(f"The deadline is {deadline}; it must be a positive number of seconds.")
    outcomes = [_grade_plain(*pair) for pair in zip(responses, answers, strict=True)]
    hard = list(dict.fromkeys(item for item in outcomes if isinstance(item, Comparison)))
    replies = dict(zip(hard, compare_all(hard, deadline), strict=True))
    return [
        item if isinstance(item, Grade) else _from_reply(item, *replies[item]) for item in outcomes
    ]


def _grade_plain(response: str, answer: str) -> Grade | Comparison:
    """The grade, or the comparison that it takes computer algebra to make."""
    kind, reference = read_reference(answer)
    if not 0 < len(reference) <= MAX_ANSWER:
        return Grade("error")
    offered = candidates(response, kind)
    if not offered:
        return Grade("unparseable")
    if kind != "maths":
        return Grade("correct" if offered == [reference] else "wrong", ", ".join(sorted(offered)))
    expected, numbers = read_number(reference), list(map(read_number, offered))
    if expected is None or None in numbers:
        return Comparison(tuple(offered), reference)
    if _is_unevaluated(offered, reference):
        return Grade("unevaluated", ", ".join(offered))
    correct = all(number and number.matches(expected) for number in numbers)
    spellings = sorted(set(map(str, numbers)))
    return Grade("correct" if correct and len(spellings) == 1 else "wrong", ", ".join(spellings))


def _from_reply(comparison: Comparison, category: str, forms: list[str]) -> Grade:
    """Spell numbers as the fast path does, so that a vote does not depend on the path taken."""
    if not forms:
        return Grade(category)
    # Whatever its value, arithmetic must not vote with the number that it comes to.
    if (category == "correct" or all(map(read_number, forms))) and _is_unevaluated(*comparison):
        return Grade("unevaluated", ", ".join(comparison.offered))
    pairs = zip(comparison.offered, forms, strict=True)
    spellings = {str(read_number(text) or read_number(form) or form) for text, form in pairs}
    return Grade(category, ", ".join(sorted(spellings)))


def _is_unevaluated(offered: Sequence[str], reference: str) -> bool:
    """A number is asked for and none is given. Otherwise copying "12+34" would earn the reward."""
    if any(map(worked_out, offered)):
        return False
    expected = read_number(reference)  # strictly, since the x of "2x" is no unit
    return expected is not None and not expected.division
