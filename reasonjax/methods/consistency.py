"""Train the consistency model on labelled pairs.

A quarter of each batch is sampled pairs. The rest is made from the dialogues: a target beside a
rewording, and beside that with two steps swapped, a value changed or words left out. Where it is
known at which token two texts part, each token is labelled too, and each value has wrong ones set
beside it: a small model learns little from one bit a pair.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np

from reasonjax.batch import Example
from reasonjax.data.problem import Problem
from reasonjax.evaluation.evaluate import Result
from reasonjax.evaluation.statistics import estimate
from reasonjax.loop import Experience, Method, Step
from reasonjax.model import Model
from reasonjax.tasks.dialogues.agreement import PEERS, VARIANTS, first_difference
from reasonjax.tasks.dialogues.format import Turn
from reasonjax.text.tokenizer import Tokenizer
from reasonjax.verifiers.consistency import ROLE, Pair, agreement, encode
from reasonjax.verifiers.loss import VerifierLoss, with_imitation

_RIVALS = 4


def consistency(
    dialogues: Sequence[Problem], sampled: Sequence[Pair], *, batch_size: int, seed: int
) -> Method:
    turns = _turns(dialogues)
    kinds = [[pair for pair in sampled if pair.agrees == kind] for kind in (True, False)]

    def collect(step: Step) -> Experience:
        random, model = Random(f"{seed} {step.number}"), step.model
        pairs = [random.choice(own) for own in kinds if own for _ in range(max(batch_size // 8, 1))]
        while len(pairs) < batch_size:
            pairs += made_pairs(random.choice(turns), random)
        made = [_examples(model.tokenizer, pair) for pair in pairs[:batch_size]]
        made = [one for one in made if len(one[0].tokens) <= model.params.spec.context]
        if not made:
            return Experience([], warning="every pair is longer than the model's context.")
        labelled, imitated = [one for one, _ in made], [one for _, one in made if one]
        labelled += [rival for one in imitated for rival in _rivals(model.tokenizer, one, random)]
        return Experience([with_imitation(labelled, imitated, 1.0)])

    return Method(collect, VerifierLoss(ROLE, imitates=True), measure=lambda model, when: {})


def _turns(dialogues: Sequence[Problem]) -> list[Turn]:
    return [turn for problem in dialogues for turn in problem.columns["turns"]]


def _meaning(turn: Turn) -> str:
    return repr(turn.get("wordings") or turn["target"])


def simulated_pair(turn: Turn, text: str) -> Pair:
    difference = first_difference(turn, text)
    return Pair(turn["target"], text, difference is None, difference)


def made_pairs(turn: Turn, random: Random) -> list[Pair]:
    """They share their target, and so its tokens."""
    kinds = "reworded", "reordered", "changed", random.choice(["reworded", "shortened"])
    texts = filter(None, (VARIANTS[kind](turn, random) for kind in kinds))
    return [simulated_pair(turn, text) for text in texts]


def _examples(tokenizer: Tokenizer, pair: Pair) -> tuple[Example, Example | None]:
    """Its labels, and the part of its text that agrees."""
    tokens, own = encode(tokenizer, pair.target, pair.text)
    last = np.array([len(tokens) - 1])
    if not pair.agrees and pair.difference is None:
        return Example(tokens, last, {"right": 0.0, "emphasis": 1.0}), None
    ends = np.cumsum([len(tokenizer.token_bytes()[token]) for token in tokens[own]])
    sound = ends <= (np.inf if pair.agrees else len(pair.text[: pair.difference].encode()))
    values = {"right": np.append(sound, pair.agrees).astype(float)}
    # The verdict, and the token at which they part, each count as much as a quarter of the tokens.
    emphasis = np.ones(len(sound) + 1)
    emphasis[[sound.sum(), -1]] = max(len(sound) / 4, 1)
    labelled = Example(tokens, np.append(np.arange(own.start, own.stop), last), values)
    agreed = tokens[own][sound]
    imitated = Example.continuation(tokens[: own.start], agreed) if len(agreed) else None
    return replace(labelled, values=values | {"emphasis": emphasis}), imitated


def _rivals(tokenizer: Tokenizer, agreed: Example, random: Random) -> list[Example]:
    """At each value, the right one beside some wrong ones. In a tree, each costs one more token."""
    rivals = []
    for parent, token in zip(agreed.parent, agreed.values["target"], strict=True):
        if others := _other_values(tokenizer, int(token)):
            wrong = random.sample(others, min(_RIVALS, len(others)))
            for ids, right in [([token], 1.0), *((one, 0.0) for one in wrong)]:
                tokens = np.append(agreed.tokens[: parent + 1], ids).astype(np.int32)
                values = {"right": right, "emphasis": 2.0 * (len(wrong) if right else 1)}
                rivals.append(Example(tokens, np.array([len(tokens) - 1]), values))
    return rivals


@functools.lru_cache(maxsize=2**16)
def _other_values(tokenizer: Tokenizer, token: int) -> list[list[int]]:
    text = tokenizer.token_bytes()[token].decode(errors="replace")
    others = (word for word in PEERS.get(text.strip(), ()) if word != text.strip())
    return [tokenizer.lenient.more(text.replace(text.strip(), word)) for word in others]


def held_out_results(
    model: Model, dialogues: Sequence[Problem], trained: Sequence[Problem]
) -> dict[str, Result]:
    """How often it accepts a rewording, and rejects each kind of change.

    Dialogues share many segments, so those that any `trained` one has, in any words, are left out.
    """
    random, results, seen = Random(0), {}, set(map(_meaning, _turns(trained)))
    turns = [turn for turn in _turns(dialogues) if _meaning(turn) not in seen]
    for kind, vary in VARIANTS.items():
        pairs = {(turn["target"], text): None for turn in turns if (text := vary(turn, random))}
        if differing := [(target, text) for target, text in pairs if target != text]:
            accepted = np.array(agreement(model, differing)) > 0.5
            verb = "accepts" if kind == "reworded" else "rejects"
            results[f"consistency, {verb} {kind}"] = estimate(
                (accepted == (kind == "reworded")).tolist()
            )
    return results
