"""Chains of revisions: each attempt sees the latest ones before it (Snell et al. 2024)."""

import itertools
import math
from collections.abc import Sequence

from reasonjax.batch import common_length
from reasonjax.data.problem import Problem
from reasonjax.model import Model
from reasonjax.rollouts import judged
from reasonjax.sampler import Completion, Sampling, encode_prompts, scripts
from reasonjax.sampler.complete import reply_to
from reasonjax.sampler.coroutines import run_coroutines
from reasonjax.search.searcher import Found, Searcher
from reasonjax.search.select import answers_of, pick

MOST_SEEN = 4  # earlier attempts
_AGAIN = "Check that, and write the whole solution again, with any error corrected."

type Ids = Sequence[int]


def revision_prompt(
    model: Model, problem: Problem, prompt: Ids, attempts: Sequence[Ids], room: int
) -> list[int]:
    """The prompt, then as many of the latest attempts as leave `room`, each asked for again.

    A model that cannot chat is asked by repeating the question.
    """
    tokenizer = model.tokenizer
    again = tokenizer.follow_up(_AGAIN if tokenizer.is_chat else problem.question)
    turns = [tokenizer.ended(attempt) + again for attempt in attempts[-MOST_SEEN:]]
    while turns and len(prompt) + sum(map(len, turns)) + room > model.params.spec.context:
        del turns[0]
    return [*prompt, *itertools.chain(*turns)]


def revise(searcher: Searcher, problems: Sequence[Problem], samples: int) -> list[Found]:
    """Revision also spoils right answers, so the last attempt is not simply taken.

    A verifier's weighted vote chooses within each chain, and then among the chains. Without one,
    all attempts vote alike.
    """
    model, sampling, verifier = searcher.model, searcher.sampling, searcher.verifier
    chains = min(searcher.options.chains or math.isqrt(samples), samples)
    lengths = [len(range(chain, samples, chains)) for chain in range(chains)]
    prompts = encode_prompts(model, problems, sampling.room)
    writers = [
        _chain(model, problem, prompt, sampling, length)
        for problem, prompt in zip(problems, prompts, strict=True)
        for length in lengths
    ]
    written = list(itertools.batched(run_coroutines(model, writers, searcher.key), chains))
    groups = [[one for attempts, _ in own for one in attempts] for own in written]
    rollout = judged(searcher.task, problems, prompts, groups)
    scores = rollout.score(verifier.scorer) if verifier else [[] for _ in groups]
    found = []
    for prompt, group, scored, own in zip(prompts, rollout.groups, scores, written, strict=True):
        values, answers = [score.value for score in scored], answers_of(group)
        at = _by_chain(answers, values, lengths) if verifier else pick("majority", answers, [])
        read, generated = sum(read for _, read in own), sum(one.completion.sampled for one in group)
        cost = searcher.cost(len(prompt) + read, generated, list(zip(group, scored, strict=False)))
        found.append(Found(group[at], group, values, cost))
    return found


def _chain(
    model: Model, problem: Problem, prompt: list[int], sampling: Sampling, length: int
) -> scripts.Script[tuple[list[Completion], int]]:
    """Its attempts, and the tokens that it had to read: when the window moves, all of it."""
    attempts: list[Completion] = []
    known, read = prompt, 0
    for _ in range(length):
        earlier = [one.tokens.tolist() for one in attempts[-MOST_SEEN:]]
        context = revision_prompt(model, problem, prompt, earlier, sampling.room)
        read += len(context) - common_length(known, context)
        attempts.append((yield from reply_to(model, context, sampling)))
        known = context + attempts[-1].tokens.tolist()
    return attempts, read


def _by_chain(answers: list[str | None], scores: list[float], lengths: list[int]) -> int:
    def best(places: Sequence[int]) -> int:
        return places[pick("weighted", [answers[p] for p in places], [scores[p] for p in places])]

    ends = [0, *itertools.accumulate(lengths)]
    return best([best(range(*span)) for span in itertools.pairwise(ends)])
