"""How often a model checks or corrects itself, going by the English phrases that announce it."""

import re

from reasonjax.evaluation.evaluate import Evaluation, Result
from reasonjax.evaluation.statistics import estimate

_CHECK = re.compile(
    r"\b(?:wait\b|actually,|double-check|re-?check|let(?: me| us|'s) (?:check|verify)"
    r"|i made (?:a mistake|an error)|that(?: is|'s) (?:wrong|not right))",
    re.IGNORECASE,
)


def self_checks(evaluation: Evaluation) -> dict[str, Result]:
    """The share of replies that do, and how many of those end right."""
    pairs = zip(evaluation.completions, evaluation.verdicts, strict=True)
    found = [(bool(_CHECK.search(one.text)), verdict.correct) for [one], [verdict] in pairs]
    results = {"checks itself": estimate([checks for checks, _ in found])}
    right = [correct for checks, correct in found if checks]
    return results | ({"right after checking": estimate(right)} if right else {})
