"""A problem, whatever file or generator it came from."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Problem:
    """Every field is plain JSON, so that hosts can exchange problems."""

    prompt: str | list[dict[str, str]]  # a question, or chat messages with `role` and `content`
    answer: str | None = None  # the final answer alone
    solution: str | None = None  # a worked response to imitate
    stratum: str | None = None  # results are also reported for each stratum
    origin: str = ""  # where a message can point to, such as "train.jsonl, line 12"
    columns: dict[str, Any] = field(default_factory=dict)  # the record, for reward functions

    @property
    def question(self) -> str:
        """The prompt as one text."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n\n".join(message["content"] for message in self.prompt)
