"""A thinking context: background and guidelines, a line `#action calls#`, and definitions."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reasonjax.actions.action import Action, from_definition
from reasonjax.actions.retrieval import Index, read_folder
from reasonjax.data.records import json_values
from reasonjax.errors import UserError

CALLS = "#action calls#"
_CALLS = re.compile(r"^[ \t]*#[ \t]*action[ \t]+calls[ \t]*#[ \t]*$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Context:
    text: str  # as the model sees it
    actions: Sequence[Action] = ()
    name: str = ""

    @classmethod
    def of(cls, background: str, actions: Sequence[Action], name: str = "") -> "Context":
        lines = [CALLS, *(action.definition() for action in actions)] if actions else []
        return cls("\n".join([background.strip(), *lines]).strip(), actions, name)


def read_context(text: str, file: Path) -> tuple[str, list[Action]]:
    """Its background and its definitions. A JSON file has only the latter."""
    if file.suffix.lower() in (".json", ".jsonl"):
        background, definitions = "", text
    else:
        background, definitions, *_ = *_CALLS.split(text, maxsplit=1), ""
    actions = []
    # Blank lines stand for the background, so that a message names the file's own line.
    for line, value in json_values("\n" * background.count("\n") + definitions, str(file)):
        if not isinstance(value, dict):
            raise UserError(f"{file}, line {line}: an action's definition is a JSON object.")
        actions.append(from_definition(value, f"{file}, line {line}"))
    return background.strip(), actions


def read_contexts(folder: str) -> dict[str, tuple[str, list[Action]]]:
    """By file."""
    texts = read_folder(folder, "--contexts")
    return {str(file): read_context(text, file) for file, text in texts.items()}


class Library:
    """Local contexts. However many there are, the prompt holds none of them."""

    def __init__(self, contexts: Sequence[Context]) -> None:
        self._contexts, self._index = (
            contexts,
            Index([f"{one.name} {one.text}" for one in contexts]),
        )

    def over(self, contexts: Sequence[Context]) -> "Library":
        """The same texts with other actions behind them, without indexing them again."""
        library = copy.copy(self)
        library._contexts = contexts
        return library

    def find(self, query: str) -> Context | None:
        return next((self._contexts[at] for at in self._index.best(query, 1)), None)
