"""Built-in actions that stay on this machine: Calculate, Open file, and a search of a folder."""

import re
from decimal import Context
from pathlib import Path
from typing import Annotated

from reasonjax.actions.action import Action, ActionError, from_function
from reasonjax.actions.retrieval import Index, read_folder
from reasonjax.errors import UserError
from reasonjax.text.arithmetic import value

RESULTS = 3  # of a search
_MOST_CHARACTERS = 2**16  # of a file
_PASSAGE = re.compile(r"\S.{0,600}(?:\n\n|\Z)|\S.{0,600}\s|\S{1,600}", re.DOTALL)


def calculate(expression: Annotated[str, "numbers, brackets and + - * / % ^"]) -> str:
    """Work out an arithmetic expression exactly. Raises: it is malformed, or too large."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|\$|=\s*$", "", expression).replace("^", "**")
    try:
        result = value(text.replace("\u00d7", "*").replace("÷", "/").replace("\u2212", "-"))
    except ZeroDivisionError:
        raise ActionError("division by zero.") from None
    except ValueError as error:
        raise ActionError(f"{error}.") from None
    if result.denominator == 1:
        return str(result)
    digits = Context(prec=12 + len(str(abs(int(result)))))
    return f"{digits.normalize(digits.divide(result.numerator, result.denominator)):f}"


CALCULATE = from_function(calculate, pace="instant")


def file_opener(folder: str) -> Action:
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"--files {folder} is not a folder.")

    def open_file(path: Annotated[str, "of a text file, or of a folder to list"]) -> str:
        """Read one of the user's files. Raises: it is absent, out of bounds, or not text."""
        target = (root / path).resolve()  # links too, so that none leads outside
        is_inside = target.is_relative_to(root)
        # Hidden files hold keys and passwords. One message for all tells nothing of the outside.
        if not is_inside or any(part[0] == "." for part in target.relative_to(root).parts):
            raise ActionError("that path is out of bounds. Open . to list the files.")
        try:
            if target.is_dir():
                names = sorted(one.name + "/" * one.is_dir() for one in target.iterdir())
                return "\n".join(name for name in names if name[0] != ".")
            if not target.is_file():
                raise ActionError("there is no such file. Open . to list the files.")
            with target.open(encoding="utf-8-sig") as file:
                return file.read(_MOST_CHARACTERS) + " [cut]" * bool(file.read(1))
        except UnicodeDecodeError:
            raise ActionError("that file is not UTF-8 text.") from None
        except OSError as error:  # whose own message would give the whole path
            raise ActionError(f"{error.strerror}.") from None

    return from_function(open_file)


def corpus_search(folder: str) -> Action:
    passages = [
        f"{file.name}: {passage.strip()}"
        for file, text in read_folder(folder, "--corpus").items()
        for passage in _PASSAGE.findall(text)
    ]
    if not passages:
        raise UserError(f"--corpus {folder} holds no text.")
    index = Index(passages)

    def search(query: Annotated[str, "a few words"]) -> str:
        """Look something up."""
        return "\n".join(passages[at] for at in index.best(query, RESULTS)) or "No results."

    return from_function(search, name="Search Internet", pace="instant")
