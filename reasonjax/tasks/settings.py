"""The settings that choose problems. Recipes and `reasonjax eval` inherit them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    data: str = "addition"
    """A built-in task (addition, chain, code-word, compare, countdown, dialogues, digit-sum,
    least-n; options as in addition:digits=1-5), a JSONL, JSON, CSV, TSV or Parquet file, tfds:NAME,
    hf:NAME or reasoning-gym:NAME."""
    eval_data: str | None = None
    """Problems to hold out, given like --data. By default they come from --data."""
    prompt_column: str | None = None
    """The column with the question, or a template such as '{{story}} {{question}}'.
    The usual names are recognised without it."""
    answer_column: str | None = None
    """The column with the final answer, or a template."""
    solution_column: str | None = None
    """The column with a worked solution, or a template such as '{{steps}} #### {{result}}'."""
    stratum_column: str | None = None
    """The column by which results are broken down, or a template."""
    overlap: Literal["similar", "equal"] = "similar"
    """Which training problems to drop: those similar to a held-out one, or only equal ones."""
