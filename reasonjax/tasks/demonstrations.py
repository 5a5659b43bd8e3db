"""A response to imitate, in pieces. Only the model's own pieces carry loss."""

import re
from collections.abc import Sequence
from random import Random
from typing import Literal

from reasonjax.actions.calls import Call, write_call
from reasonjax.actions.local import CALCULATE
from reasonjax.data.problem import Problem
from reasonjax.text.markers import END_THINK, THINK
from reasonjax.text.steps import split_steps
from reasonjax.text.tokenizer import Tokenizer

# A slip is a mistake for the model to correct, and not to learn.
type Piece = tuple[Literal["model", "slip", "observation", "user"], str]

RETRACTION = "Wait, no."
_ANNOTATION = re.compile(r"<<([^<>=\n]+)=([^<>\n]*)>>")  # GSM8K's calls to a calculator
_SENTENCE_END = re.compile(r"(?<=[a-z$][.!?]) +(?=[A-Z])")
_LAST_DIGIT = re.compile(r"\d(?=\D*$)")


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> tuple[list[int], list[bool]]:
    """The ids that the sampler would have at the end, and which of them were given to the model."""
    tokens: list[int] = []
    given: list[bool] = []
    for at, (role, text) in enumerate(pieces):
        if role == "observation":
            ids = tokenizer.observation(text)
        elif role == "user":
            ids = tokenizer.follow_up(text)
        else:
            ids = tokenizer.more(text) if at else tokenizer.response(text)[:-1]
            ids += tokenizer.end_ids[: at + 1 == len(pieces) or pieces[at + 1][0] == "user"]
        tokens += ids
        given += [role != "model"] * len(ids)
    return tokens, given


def of_dialogue(problem: Problem) -> list[Piece]:
    pieces: list[Piece] = []
    for turn in problem.columns["turns"]:
        pieces.append(
            ("user", turn["user"]) if "user" in turn else ("observation", turn["observation"])
        )
        pieces.append(("model", turn["target"]))
    return pieces[1:]


def with_calculator(solution: str) -> list[Piece]:
    """A thought in which each <<48/2=24>> is a call to Calculate."""
    lines, summary = _lines_and_summary(solution)
    first, *rest = _ANNOTATION.split("".join(lines))
    pieces: list[Piece] = []
    text = THINK + first
    for expression, result, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        call = write_call(Call(CALCULATE.name, {"expression": expression}))
        pieces += [("model", text + call), ("observation", result)]
        text = after
    return [*pieces, ("model", text + END_THINK + _ANNOTATION.sub("", summary))]


def trace(solution: str, opener: str, closer: str, slips: float, random: Random) -> list[Piece]:
    """A thought with a step on each line, and then a summary.

    With the chance `slips`, one step comes first with a wrong last digit, and is taken back.
    """
    lines, summary = _lines_and_summary(_ANNOTATION.sub("", solution))
    numeric = [at for at, line in enumerate(lines) if _LAST_DIGIT.search(line)]
    if not numeric or random.random() >= slips:
        return [("model", opener + "".join(lines) + closer + summary)]
    at = random.choice(numeric)
    slip = _LAST_DIGIT.sub(
        lambda digit: str((int(digit[0]) + random.randrange(1, 10)) % 10), lines[at]
    )
    corrected = f"{RETRACTION}\n{''.join(lines[at:])}{closer}{summary}"
    return [("model", opener + "".join(lines[:at])), ("slip", slip), ("model", corrected)]


def _lines_and_summary(solution: str) -> tuple[list[str], str]:
    """The last line is the summary. If it is a bare `####`, a last sentence is said again first."""
    *steps, last = split_steps(_SENTENCE_END.sub("\n", solution))
    lines = [f"{step}\n" for step in steps]
    is_bare = last.startswith("####") and lines and len(lines[-1].split()) > 4
    return lines, lines[-1] + last if is_bare else last
