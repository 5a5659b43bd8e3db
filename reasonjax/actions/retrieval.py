"""Find texts by their words, with BM25."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reasonjax.data.records import require_small
from reasonjax.data.texts import find_files, read_text
from reasonjax.errors import UserError

MAX_BYTES = 2**28  # of a folder, which is indexed in memory


class Index:
    def __init__(self, texts: Sequence[str]) -> None:
        from reasonjax.sharding import hosts

        hosts.start()  # importing bm25s runs a JAX program, after which no host could join
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG on import
        self._model = bm25s.BM25()
        self._model.index([_words(text) or ["_"] for text in texts], show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """The numbers of up to `count` texts that share a word with the query, best first."""
        words = [word for word in _words(query) if word in self._model.vocab_dict]
        if not words:
            return []
        scores = self._model.get_scores(words)
        return [int(at) for at in np.argsort(-scores, kind="stable")[:count] if scores[at] > 0]


def _words(text: str) -> list[str]:
    from bm25s.stopwords import STOPWORDS_EN

    return [word for word in re.findall(r"[^\W_]+", text.casefold()) if word not in STOPWORDS_EN]


def read_folder(folder: str, flag: str) -> dict[Path, str]:
    """The text of each file under it that is not hidden."""
    files = find_files(folder)
    if not files:
        raise UserError(f"{flag} {folder} holds no file. Give a folder of text files.")
    require_small(folder, sum(file.stat().st_size for file in files), MAX_BYTES, "bytes")
    return {file: read_text(file) for file in files}
