"""`reasonjax grade FILE`."""

import json
from dataclasses import dataclass

from rich.console import Console
from tyro.conf import Positional

from reasonjax.config import parse_flags
from reasonjax.evaluation.files import grade_file
from reasonjax.evaluation.statistics import count_categories, estimate
from reasonjax.evaluation.tables import results_table


@dataclass(frozen=True)
class GradeFlags:
    """Check a file of responses against its reference answers."""

    file: Positional[str]
    """JSONL, JSON, CSV, TSV or Parquet. Each record has `response` and `answer`."""
    deadline: float = 5.0
    """Seconds allowed for each response."""
    json: bool = False
    """Print one object a line, in the file's order, with `correct`, `category` and `extracted`."""


def main(arguments: list[str]) -> None:
    flags = parse_flags(GradeFlags, arguments, "reasonjax grade")
    grades = grade_file(flags.file, deadline=flags.deadline)
    if flags.json:
        for g in grades:
            print(json.dumps({"correct": g.correct, "category": g.category, "extracted": g.answer}))
        return
    result = estimate([g.correct for g in grades])
    categories = count_categories(g.category for g in grades)
    Console().print(results_table({"responses": result | {"categories": categories}}))
