"""Rows of a CSV or TSV file. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from reasonjax.data.names import ANSWER, USUAL, canonical
from reasonjax.errors import UserError

_DELIMITERS = ",\t;|"
_HEADER_LINES = 20
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+,[0-9]+")


def read_table(file: TextIO, name: str, max_cell: int) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the line on which it starts."""
    csv.field_size_limit(max(max_cell, csv.field_size_limit()))
    skipped, delimiter = _find_header([line[:max_cell] for line in islice(file, _HEADER_LINES)])
    file.seek(0)
    rows = _rows(file, name, skipped, delimiter)
    line, header = next(rows, (0, []))
    counts = Counter(canonical(column) for column in header if column)
    if repeated := [column for column, count in counts.items() if count > 1]:
        raise UserError(f"{name}, line {line}: two columns are named {repeated[0]!r}. Rename one.")
    answers = [column for column in header if canonical(column) in ANSWER]
    width = max((i + 1 for i, column in enumerate(header) if column), default=0)

    for line, cells in rows:
        if cells == header:  # files were joined
            continue
        if len(cells) < width or any(cells[width:]):
            raise UserError(
                f"{name}, line {line}: the row has {len(cells)} cell(s) and the header {width}. "
                f"Put quotes around a cell that contains {delimiter!r}, and delete any note "
                "above or below the table."
            )
        row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        for column in answers if delimiter == ";" else ():
            if _DECIMAL_COMMA.fullmatch(row[column]):
                raise UserError(
                    f"{name}, line {line}: the comma in the answer {row[column]!r} is ambiguous. "
                    "Write decimals as 3.5, thousands as 3500 and lists as '3, 5'."
                )
        yield line, row


def _rows(file: TextIO, name: str, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines = islice(file, skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{name}, line {line}: {error}. A cell that starts with " must end with one, '
            'and have each " inside it doubled.'
        ) from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The number of lines above the header, such as a title, and the delimiter.

    The header is the first line made mostly of usual names, or else the first with several cells.
    """
    splits = [
        (i, delimiter, list(filter(str.strip, next(csv.reader([line], delimiter=delimiter)))))
        for i, line in enumerate(lines)
        for delimiter in _DELIMITERS
    ]
    usual = [s for s in splits if 2 * sum(canonical(cell) in USUAL for cell in s[2]) > len(s[2])]
    # One cell proves little below a line of several: it may be a word inside a quoted cell.
    several = [split for split in splits if len(split[2]) > 1]
    candidates = [s for s in usual if len(s[2]) > 1 or not several or s[0] <= several[0][0]]
    best = min(candidates or several, key=lambda s: (s[0], -len(s[2])), default=(0, ",", []))
    return best[0], best[1]
