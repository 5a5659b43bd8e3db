"""The one place that reads data files: JSONL, JSON, CSV, TSV and Parquet."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from reasonjax.data.names import ANSWER, PROMPT, canonical
from reasonjax.data.table import read_table
from reasonjax.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_BYTES = 4 * 2**30
MAX_LINES = 20_000_000
MAX_RECORD = 2**24  # characters

_WRAPPERS = {"data", "examples", "items", "problems", "questions", "records", "rows"}
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Record:
    fields: dict[str, Any]  # plain JSON
    origin: str  # such as "train.jsonl, line 12"


def read_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """The file's records in order. Text is UTF-8; the suffix gives the format."""
    name, file = os.fspath(path), Path(path).expanduser()
    if "://" in name:
        raise UserError(f"Cannot read {name}: data must be on a local disk. Copy it there first.")
    suffix = file.suffix.lower()
    try:
        size = file.stat().st_size
        if suffix not in SUFFIXES or not file.is_file():
            raise UserError(f"Cannot read {name}: give one file that ends in {'/'.join(SUFFIXES)}.")
        require_small(name, size, MAX_BYTES, "bytes")
        yield from _parquet(file, name) if suffix == ".parquet" else _text(file, name, suffix)
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it again as UTF-8.") from None


def require_small(name: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise UserError(f"{name} has {amount:,} {unit}; the limit is {limit:,}. Use a part of it.")


def plain(value: Any) -> Any:
    """A value from Arrow or NumPy as plain JSON. Dates and decimals become text."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def _text(path: Path, name: str, suffix: str) -> Iterator[Record]:
    with path.open("rb") as raw:
        lines = sum(block.count(b"\n") for block in iter(lambda: raw.read(2**20), b""))
    require_small(name, lines, MAX_LINES, "lines")
    with path.open(encoding="utf-8-sig") as file:
        values: Iterator[tuple[int, Any]]
        if suffix in (".csv", ".tsv"):
            values = read_table(file, name, MAX_RECORD)
        else:
            values = (
                json_values(file.read(), name) if suffix == ".json" else _json_lines(file, name)
            )
        for line, value in values:
            origin = f"{name}, line {line}"
            if not isinstance(value, dict):
                raise UserError(f'{origin}: a record must be an object, like {{"question": ...}}.')
            if suffix == ".json" and (key := _wrapper(value)):
                rows: Any = value[key]
                yield from (Record(row, f"{origin}, record {i}") for i, row in enumerate(rows, 1))
            else:
                yield Record(value, origin)


def _wrapper(value: dict[str, Any]) -> str | None:
    """The key under which an object such as {"version": 1, "data": [...]} holds the records."""
    for key in sorted(_WRAPPERS.intersection(value)):
        if isinstance(value[key], list) and all(isinstance(item, dict) for item in value[key]):
            is_record = any(canonical(name) in PROMPT + ANSWER for name in value)
            return None if is_record else key
    return None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("an object has the same key twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _json_lines(file: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(text) > MAX_RECORD:
            raise UserError(f"{name}, line {line} is over the limit of {MAX_RECORD:,} characters.")
        try:
            if not text.isspace():
                yield line, _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{name}, line {line} is not valid JSON ({getattr(error, 'msg', error)}). "
                "Write one object a line; a file with one JSON list should end in .json."
            ) from None


def json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """The items of a list, or objects one after another, parsed singly to know their lines."""

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    line, counted, at = 1, 0, skip(0)
    if in_list := text.startswith("[", at):
        at = skip(at + 1)
    try:
        while not text.startswith("]", at) if in_list else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            value, end = _DECODER.raw_decode(text, at)
            yield line, value
            at = skip(end)
            if in_list and text.startswith(",", at):
                at = skip(at + 1)
            elif in_list and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_list and skip(at + 1) < len(text):
            raise json.JSONDecodeError("Extra data after the list", text, skip(at + 1))
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
        raise UserError(f"{name}, line {line} is not valid JSON ({cause}).") from None


def _parquet(path: Path, name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            require_small(name, file.metadata.num_rows, MAX_LINES, "rows")
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            require_small(name, size, MAX_BYTES, "bytes when uncompressed")
            rows = (row for batch in file.iter_batches(4096) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(plain(row), f"{name}, row {number}")
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {name} as Parquet: {error}") from None
