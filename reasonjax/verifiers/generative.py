"""Generative verifiers (Zhang et al. 2024): the verdict is the next token, not a head's output.

    direct:          score = p(Yes | problem, solution)
    with critiques:  score = mean over K sampled critiques c of p(Yes | problem, solution, c)

p is over the whole vocabulary, not renormalised between Yes and No.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from reasonjax import forward
from reasonjax.batch import Example
from reasonjax.data.step_labels import LabelledSolution
from reasonjax.model import Model, with_heads
from reasonjax.sampler import Completion, Sampling, generate
from reasonjax.scorers import Score
from reasonjax.tasks.options import parse_options
from reasonjax.text.tokenizer import Tokenizer
from reasonjax.verifiers import rationales
from reasonjax.verifiers.requests import distinct, encode_requests, request, require_spelled
from reasonjax.words import with_words

QUESTION = "Is the answer correct (Yes/No)?"
VERIFY = "Let's verify step by step."
YES, NO = "Yes", "No"
WORDS = (QUESTION, VERIFY, YES, NO, *rationales.WORDS)

type Pair = tuple[list[int], list[int]]  # a prompt's ids, and its continuation's


@dataclass(frozen=True)
class Reading:
    """How a generative verifier is read. It travels with the model, as its role."""

    critiques: int = 0  # K; 0 asks for the verdict at once
    tokens: int = 0  # the limit on a critique

    @property
    def role(self) -> str:
        options = f":critiques={self.critiques},tokens={self.tokens}"
        return "genrm" + (options if self.critiques else "")

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(**parse_options("genrm", model.role.partition(":")[2], vars(cls())))


def as_genrm(model: Model, reading: Reading) -> Model:
    return with_heads(with_words(model, WORDS), {}, reading.role)


def genrm_scores(model: Model, solutions: Sequence[LabelledSolution]) -> list[Score]:
    """Equal solutions are read once. A score's `critique` is the first of those sampled."""
    require_spelled(model, solutions)
    reading = Reading.of(model)
    return _critiqued(model, solutions, reading) if reading.critiques else _direct(model, solutions)


def _direct(model: Model, solutions: Sequence[LabelledSolution]) -> list[Score]:
    yes = verdict(model.tokenizer, True)
    prompts, at = distinct(_prompts(model, solutions, QUESTION, len(yes)))
    chances = mean_chances(model, [[(prompt, yes)] for prompt in prompts])
    return [Score(chances[place]) for place in at]


def _critiqued(
    model: Model, solutions: Sequence[LabelledSolution], reading: Reading
) -> list[Score]:
    question, yes = after_critique(model.tokenizer, True)
    prompts, at = distinct(_prompts(model, solutions, VERIFY, reading.tokens + len(question + yes)))
    # The key is fixed, so a call repeats. Critiques still depend on a solution's place in it.
    sampling, key = Sampling(reading.tokens), jax.random.key(0)
    groups = generate(model, prompts, sampling, samples=reading.critiques, key=key)
    asked = [
        [([*prompt, *_without_end(critique), *question], yes) for critique in group]
        for prompt, group in zip(prompts, groups, strict=True)
    ]
    chances = mean_chances(model, asked)
    return [Score(chances[place], critique=groups[place][0].text) for place in at]


def mean_chances(model: Model, groups: Sequence[Sequence[Pair]]) -> list[float]:
    """For each group, the mean probability of its continuations. It is not a vote."""
    examples = [Example.continuation(*pair) for group in groups for pair in group]
    chances = (np.exp(one.sum(dtype=np.float64)) for one in forward.logprobs(model, examples))
    return [float(np.mean([next(chances) for _ in group])) for group in groups]


def verification_pairs(
    tokenizer: Tokenizer, solution: LabelledSolution, right: bool, critique: str | None
) -> list[Pair]:
    """What to imitate: the verdict, and the critique before it if there is one.

    A critique is a whole reply, so sampling stops after it. The verdict branches off in place
    of its end token, and a packed row holds their common tokens once.
    """
    tokenizer, instruction = tokenizer.lenient, QUESTION if critique is None else VERIFY
    prompt = tokenizer.prompt(request(solution, instruction).prompt)
    if critique is None:
        return [(prompt, verdict(tokenizer, right))]
    reply = tokenizer.response(critique)
    question, answer = after_critique(tokenizer, right)
    return [([*prompt, *reply[:-1], *question], answer), (prompt, reply)]


def verdict(tokenizer: Tokenizer, right: bool) -> list[int]:
    """The ids that open a reply with Yes or No: one token, in most vocabularies."""
    return tokenizer.response(YES if right else NO)[:-1]


def after_critique(tokenizer: Tokenizer, right: bool) -> Pair:
    return tokenizer.more(f"\n{QUESTION}\n"), tokenizer.more(YES if right else NO)


def _prompts(
    model: Model, solutions: Sequence[LabelledSolution], instruction: str, reply: int
) -> list[list[int]]:
    requests = [request(one, instruction) for one in solutions]
    return encode_requests(model, requests, reply)


def _without_end(critique: Completion) -> list[int]:
    return critique.tokens[: -1 if critique.stop_reason == "end" else None].tolist()
