"""Grade responses that were saved to a file, by this library or any other."""

import math
import os

from reasonjax.data import names
from reasonjax.data.records import Record, read_records
from reasonjax.errors import UserError
from reasonjax.grading import Grade, grade

_RESPONSE = ("response", "completion")  # the second is samples.jsonl's name


def grade_file(path: str | os.PathLike[str], *, deadline: float = 5.0) -> list[Grade]:
    """A grade for each record. One whose `stop_reason` is "length" is "truncated"."""
    rows = [_row(record) for record in read_records(path)]
    if not rows:
        raise UserError(f"{path} holds no records. Each needs a `response` and an `answer`.")
    responses = ["" if truncated else response for response, _, truncated in rows]
    grades = grade(responses, [answer for _, answer, _ in rows], deadline=deadline)
    return [Grade("truncated") if row[2] else g for row, g in zip(rows, grades, strict=True)]


def _row(record: Record) -> tuple[str, str, bool]:
    fields = {names.canonical(name): value for name, value in record.fields.items()}

    def text(usual: tuple[str, ...], purpose: str) -> str:
        name = next((name for name in usual if name in fields), None)
        if name is None:
            columns = ", ".join(map(repr, record.fields))[:300]
            raise UserError(f"{record.origin} has no `{purpose}`. Its columns are {columns}.")
        value = fields[name]
        if isinstance(value, list | dict):
            raise UserError(
                f"{record.origin}: `{name}` must be one text. Give each its own record."
            )
        missing = value is None or (isinstance(value, float) and math.isnan(value))
        return "" if missing else str(value).strip()

    # A model may well say nothing, but then there must still be something to compare with.
    response, answer = text(_RESPONSE, "response"), text(names.ANSWER, "answer")
    if not answer:
        raise UserError(f"{record.origin}: the answer is empty. Fill it in or remove the record.")
    return response, answer, str(fields.get("stop_reason")).strip().lower() == "length"
