"""Writing a run's files so that a kill at any moment leaves them readable."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from reasonjax.errors import UserError
from reasonjax.run_folder.lock import is_remote

type Record = dict[str, Any]


def write_whole(path: epath.Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)


class Log:
    """A JSON Lines file. A bucket cannot append, so it gets a copy at each `sync`."""

    def __init__(self, path: epath.Path, spool: Path) -> None:
        self._path, self._spool = path, spool

    def append(self, records: Iterable[Record]) -> None:
        with self._spool.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(_finite(record)) + "\n" for record in records)

    def read(self) -> list[Record]:
        return [json.loads(line) for line in self._spool.read_bytes().splitlines()]

    def sync(self) -> None:
        with self._spool.open("ab") as file:
            os.fsync(file.fileno())
        if is_remote(self._path):
            epath.Path(self._spool).copy(self._path, overwrite=True)


@contextlib.contextmanager
def open_log(path: epath.Path, keep: Callable[[Record], bool]) -> Iterator[Log]:
    """Continue a log, cut before its first line that is incomplete or that `keep` refuses."""
    with tempfile.TemporaryDirectory() as scratch:
        spool = Path(scratch, path.name) if is_remote(path) else Path(path)
        if is_remote(path) and path.exists():
            path.copy(spool)
        spool.touch()
        with spool.open("r+b") as file:
            size = 0
            for number, line in enumerate(file, 1):
                try:
                    if not line.endswith(b"\n") or not keep(json.loads(line)):
                        break
                except (KeyError, ValueError):
                    raise UserError(
                        f"{path}, line {number} is damaged. Mend or delete it."
                    ) from None
                size += len(line)
            file.truncate(size)
        log = Log(path, spool)
        try:
            yield log
        finally:
            log.sync()


def _finite(record: Record) -> Record:
    """JSON has no NaN."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
