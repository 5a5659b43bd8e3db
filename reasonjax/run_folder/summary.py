"""summary.json: the results of a finished run or evaluation, by name.

A result is an accuracy, {"accuracy", "low", "high", "n"}, or any other figure, such as a loss or an
AUC, {"value", "n"}, with `low` and `high` if it has an interval.
"""

import json
from typing import Any

from etils import epath

from reasonjax.errors import UserError
from reasonjax.run_folder import manifest
from reasonjax.run_folder.files import write_whole

FILE = "summary.json"

type Results = dict[str, dict[str, Any]]


def dumps(results: Results) -> str:
    return json.dumps({"format": manifest.FORMAT, "results": results}, indent=2)


def write(folder: epath.Path, results: Results) -> None:
    write_whole(folder / FILE, dumps(results) + "\n")


def read(folder: epath.Path) -> Results | None:
    """None until the run has finished."""
    try:
        return (
            json.loads((folder / FILE).read_text())["results"] if (folder / FILE).exists() else None
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read {folder / FILE}: {error}. Move it away, and repeat the command."
        ) from error


def parts(result: dict[str, Any]) -> Results:
    """The figures that a value is made of, such as the two accuracies behind an F1."""
    if "accuracy" in result:
        return {}
    return {
        name.replace("_", " "): part
        for name, part in result.items()
        if isinstance(part, dict) and "n" in part and ("accuracy" in part or "value" in part)
    }


def value_texts(result: dict[str, Any]) -> tuple[str, str]:
    """A value and its interval, as tables show them. A figure of None could not be measured."""
    value, low, high = (
        "unknown" if result.get(name) is None else f"{result[name]:#.4g}".removesuffix(".")
        for name in ("value", "low", "high")
    )
    return value, "" if low == high == "unknown" else f"{low} to {high}"
