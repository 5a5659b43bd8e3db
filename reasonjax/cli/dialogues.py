"""`reasonjax dialogues FILE`: write generated dialogues."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from reasonjax.config import parse_flags
from reasonjax.errors import UserError
from reasonjax.tasks.dialogues.task import dialogues


@dataclass(frozen=True)
class DialogueFlags:
    """Write dialogues over the simulated services, for --data. Each is marked as generated."""

    file: Positional[str]
    """A new file, whose name ends in .jsonl."""
    size: int = 1000
    """How many."""
    calls: Literal["action", "json"] = "action"
    """Action calls, or JSON function calls."""


def main(arguments: list[str]) -> None:
    flags = parse_flags(DialogueFlags, arguments, "reasonjax dialogues")
    if not flags.file.endswith(".jsonl"):
        raise UserError(f"{flags.file} must end in .jsonl.")
    problems = dialogues(flags.size, flags.calls).train
    try:
        with Path(flags.file).expanduser().open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(problem.columns) + "\n" for problem in problems)
    except OSError as error:
        raise UserError(f"Cannot write {flags.file}: {error.strerror}. Give a new file.") from None
    print(f"Wrote {len(problems):,} dialogues to {flags.file}")
