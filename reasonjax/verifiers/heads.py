"""Verifiers that are a linear head on a model's hidden states (Lightman et al. 2023).

orm         one logit, trained on the outcome at every token and read at the last
prm         negative, neutral or positive, at the last token of each step
preference  one unscaled reward, at the last token

They read text, so their tokenizer need not be the policy's. Steps are encoded one at a time and
located by their lengths: there is no marker to lose, and no padding id to search for.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from reasonjax.batch import Example
from reasonjax.data.problem import Problem
from reasonjax.data.step_labels import Label, LabelledSolution, is_right
from reasonjax.errors import UserError
from reasonjax.forward import read
from reasonjax.model import Model, with_heads
from reasonjax.nn.transformer import head_scores
from reasonjax.sampler.prefixes import PrefixCache
from reasonjax.scorers import Score
from reasonjax.sharding import hosts
from reasonjax.text.steps import encode_steps
from reasonjax.text.tokenizer import Tokenizer

type Role = Literal["orm", "prm"]
type Reduction = Literal["product", "minimum", "last"]
type Terms = dict[str, jax.Array]

CLASSES = ("negative", "neutral", "positive")  # the rows of a PRM's `score` head
REDUCTIONS: dict[Reduction, Callable[[Sequence[float]], float]] = {
    "product": math.prod,
    "minimum": min,
    "last": lambda steps: steps[-1],
}


def with_head(model: Model, role: Role) -> Model:
    """A model that already has the role keeps its head. Any other gets one that prefers nothing."""
    if model.role == role:
        return model
    classes = len(CLASSES) if role == "prm" else 1
    return with_heads(model, {"score": np.zeros((classes, model.params.spec.width))}, role)


def encode(tokenizer: Tokenizer, solution: LabelledSolution) -> tuple[np.ndarray, np.ndarray]:
    """All the ids, and the index of the last one of the prompt and of each step."""
    prompt = tokenizer.prompt(solution.problem.prompt)
    reply, ends = encode_steps(tokenizer.lenient, solution.steps, finished=solution.finished)
    return np.array(prompt + reply, np.int32), np.array([0, *ends]) + len(prompt) - 1


def outcome_example(tokenizer: Tokenizer, solution: LabelledSolution) -> Example:
    """A term for every token of the solution."""
    assert solution.outcome is not None
    tokens, last = encode(tokenizer, solution)
    return Example(tokens, np.arange(last[0] + 1, len(tokens)), {"right": float(solution.outcome)})


def process_example(tokenizer: Tokenizer, solution: LabelledSolution) -> Example:
    """A term for each labelled step through the first negative one. Later tokens are left out."""
    tokens, last = encode(tokenizer, solution)
    labelled = {at: label for at, label in enumerate(solution.supervised, 1) if label is not None}
    parent = last[list(labelled)]
    chances = np.array([_chances(label) for label in labelled.values()])
    return Example(tokens[: parent[-1] + 1], parent, dict(zip(CLASSES, chances.T, strict=True)))


def vouched_for(tokenizer: Tokenizer, solution: LabelledSolution, role: str) -> Example | None:
    """As much of the solution as a verifier's own kind of label calls right, to be imitated."""
    tokens, last = encode(tokenizer, solution)
    if role == "prm":
        steps = len(list(itertools.takewhile(is_right, solution.labels)))
    else:
        steps = len(solution.steps) if solution.outcome else 0
    prompt, vouched = np.split(tokens[: last[steps] + 1], [last[0] + 1])
    return Example.continuation(prompt, vouched) if steps else None


def _chances(label: Label) -> list[float]:
    if isinstance(label, float | int):
        return [1.0 - label, 0.0, label]
    return [float(label == name) for name in CLASSES]


def outcome_loss(logits: jax.Array, values: Terms) -> tuple[jax.Array, jax.Array]:
    """-y log p - (1 - y) log(1 - p), for the outcome y; and where the head agrees with it.

    A two-way head has a logit for yes and one for no, and p is their softmax.
    """
    logit, right = logits[..., 0] - logits[..., 1:].sum(axis=-1), values["right"]
    return optax.sigmoid_binary_cross_entropy(logit, right), (logit > 0) == (right > 0.5)


def process_loss(logits: jax.Array, values: Terms) -> tuple[jax.Array, jax.Array]:
    """-sum over the classes of y log p, where a soft label y spreads over negative and positive."""
    labels = jnp.stack([values[name] for name in CLASSES], axis=-1)
    agrees = (jax.nn.softmax(logits)[..., 0] > 0.5) == (labels[..., 0] > 0.5)
    return optax.softmax_cross_entropy(logits, labels), agrees


def score_solutions(
    model: Model,
    solutions: Sequence[LabelledSolution],
    reduction: Reduction = "product",
    cache: PrefixCache | None = None,
) -> list[Score]:
    """Score the steps as given. Equal solutions are read once, and so are shared beginnings.

    A step's score is P(positive) + P(neutral), and `reduction` makes the solution's from them.
    With the model's `cache`, what earlier calls read is not read again.
    """
    if model.role == "preference":
        return score_replies(model, [(one.problem, one.text, one.finished) for one in solutions])
    keys = [(repr(one.problem.prompt), one.steps, one.finished) for one in solutions]
    distinct, examples = dict(zip(keys, solutions, strict=True)), []
    for solution in distinct.values():
        tokens, last = encode(model.tokenizer, solution)
        _require_fit(model, solution.problem, len(tokens))
        examples.append(Example(tokens, last[1:] if model.role == "prm" else last[-1:], {}))
    if cache:
        head = hosts.fetch(model.params.heads["score"])
        states = cache.compute_hidden_states(
            [one.tokens.tolist() for one in examples], [one.parent.tolist() for one in examples]
        )
        found = [one.astype(np.float32) @ head.T for one in states]
    else:
        found = read(model, examples, head_scores)
    scores = (_score(logits, reduction) for logits in found)
    by_key = dict(zip(distinct, scores, strict=True))
    return [by_key[key] for key in keys]


def _score(logits: np.ndarray, reduction: Reduction) -> Score:
    # In float64, since float32 would round a confident verifier's best solutions into a tie.
    logits = logits.astype(np.float64)
    if logits.shape[1] == 1:
        return Score(float(np.exp(-np.logaddexp(0, -logits[0, 0]))))
    log_right = np.logaddexp.reduce(logits[:, 1:], axis=1) - np.logaddexp.reduce(logits, axis=1)
    steps = tuple(np.exp(np.minimum(log_right, 0)).tolist())
    return Score(REDUCTIONS[reduction](steps), steps)


def score_replies(model: Model, replies: Sequence[tuple[Problem, str, bool]]) -> list[Score]:
    """A preference model's reward for each (problem, text, whether the reply is finished)."""
    examples = []
    for problem, text, finished in replies:
        tokens = model.tokenizer.prompt(problem.prompt) + model.tokenizer.lenient.response(text)
        length = len(tokens) - (not finished)  # an unfinished reply has no end token
        _require_fit(model, problem, length)
        examples.append(Example(np.array(tokens[:length], np.int32), np.array([length - 1]), {}))
    return [Score(reward.item()) for reward in read(model, examples, head_scores)]


def _require_fit(model: Model, problem: Problem, tokens: int) -> None:
    if tokens > (context := model.params.spec.context):
        raise UserError(
            f"{problem.origin or 'A problem'}: it has {tokens} tokens with its solution, and "
            f"{model.name} reads at most {context}. Use shorter solutions, or another verifier."
        )
