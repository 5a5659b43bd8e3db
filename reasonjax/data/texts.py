"""Plain text, from files of any size or from a column of records. It is read as a stream."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from reasonjax.data.names import canonical
from reasonjax.data.records import SUFFIXES, Record, read_records
from reasonjax.errors import UserError

# Files are read in sections, so that a part of even a single small file can be held out.
_SECTIONS, _SHORTEST_SECTION, _LONGEST_SECTION = 100, 1000, 2**16  # a count, and characters


class Text(NamedTuple):
    text: str
    origin: str
    ends: bool = True  # False for a section that its file continues


def find_files(name: str) -> list[Path]:
    """A file, the files under a folder, or those that match a pattern; never hidden ones."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = glob.glob(pattern, recursive=True)  # noqa: PTH207 (Path.glob finds hidden files)
    return sorted(file for file in map(Path, matches) if file.is_file())


def holds_records(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def read_texts(files: list[Path], column: str) -> Iterator[Text]:
    """The `column` of each file of records, and the sections of any other file."""
    size = sum(file.stat().st_size for file in files if not holds_records(file))
    section = min(max(size // _SECTIONS, _SHORTEST_SECTION), _LONGEST_SECTION)
    for file in files:
        if holds_records(file):
            yield from column_texts(read_records(file), column)
        else:
            yield from _sections(file, section)


def read_text(file: Path) -> str:
    try:
        text = file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text. Save it again as UTF-8, or move it away.")
    return text


def find_column(record: Record, column: str) -> str | None:
    """The record's own spelling of `column`."""
    return next((name for name in record.fields if canonical(name) == canonical(column)), None)


def column_texts(records: Iterable[Record], column: str) -> Iterator[Text]:
    for record in records:
        name = find_column(record, column)
        if name is None or not isinstance(record.fields[name], str | None):
            raise UserError(
                f"{record.origin} has no text in a column {column!r}. Its columns are "
                f"{', '.join(map(repr, record.fields)):.300}. Name one with --text-column."
            )
        if (text := record.fields[name]) and not text.isspace():
            yield Text(text, record.origin)


def _sections(path: Path, size: int) -> Iterator[Text]:
    """`size` characters at a time, and the rest of their last line."""
    remedy = "Save it as UTF-8, or leave it out with a pattern such as 'FOLDER/**/*.txt'."
    try:
        with path.open(encoding="utf-8-sig") as file:
            blocks = iter(lambda: file.read(size) + file.readline(size), "")
            line, text = 1, next(blocks, "")
            while text:
                following = next(blocks, "")
                if "\0" in text:
                    raise UserError(f"{path} is not UTF-8 text. {remedy}")
                if not text.isspace():
                    yield Text(text, f"{path}, from line {line}", ends=not following)
                line, text = line + text.count("\n"), following
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. {remedy}") from None
