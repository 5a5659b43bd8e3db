"""Multiple choice: the choices become lines of the prompt, and the answer a letter."""

import json
import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from reasonjax.errors import UserError


def multiple_choice(
    choices: Any, answer: Any, as_text: Callable[[Any], str | None]
) -> tuple[str, str | None]:
    """The "(A) ..." lines and the right letter.

    `answer` is a choice's label, its text, or its place from 0 as a JSON or Parquet integer.
    """
    labels, values = _labels_and_values(choices)
    texts = [as_text(value) or "" for value in values]
    own_letters = [re.match(rf"\(?{x}[).:] *", t) for x, t in zip(labels, texts, strict=True)]
    if labels[0] == "A" and all(own_letters):
        texts = [match.string[match.end() :] for match in own_letters if match]
    lines = "\n".join(f"({x}) {text}" for x, text in zip(ascii_uppercase, texts, strict=False))

    given = as_text(answer)
    if given is None:
        return lines, None
    if (label := given.strip("().").upper()) in labels:
        place = labels.index(label)
    elif type(answer) is int and answer not in values and 0 <= answer < len(texts):
        place = answer
    elif given in texts:
        place = texts.index(given)
    else:
        raise UserError(f"the answer {given[:80]!r} is none of the choices. Give its letter.")
    return lines, ascii_uppercase[place]


def _labels_and_values(choices: Any) -> tuple[list[str], list[Any]]:
    try:
        if isinstance(choices, str):  # a cell of a table
            choices = json.loads(choices)
        if isinstance(choices, dict) and "text" in choices:
            labels, values = choices["label"], choices["text"]
        elif isinstance(choices, dict):
            labels, values = list(choices), list(choices.values())
        elif isinstance(choices[0], dict):
            labels, values = [c["label"] for c in choices], [c["text"] for c in choices]
        else:
            labels, values = ascii_uppercase[: len(choices)], choices
        if isinstance(values, list) and 0 < len(labels) == len(values) <= len(ascii_uppercase):
            return [str(label).upper() for label in labels], values
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise UserError(
        'the choices must be a list of up to 26, such as ["red", "green"]. To lay them out '
        "yourself, use a template: --prompt-column '{{question}} {{choices}}'."
    )
