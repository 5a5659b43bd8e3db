"""A conversation with a model. Each turn goes on from the cache of the one before."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax

from reasonjax import grading
from reasonjax.actions.toolbox import Episode
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.settings import Strategy
from reasonjax.model import Model
from reasonjax.sampler import Completion, Sampling, encode_prompts, scripts
from reasonjax.sampler.complete import reply_to
from reasonjax.sampler.conversation import converse, without_calls
from reasonjax.sampler.coroutines import run_coroutines
from reasonjax.sampler.prefixes import PrefixCache
from reasonjax.sampler.stops import cut
from reasonjax.sampler.thinking import parts_of
from reasonjax.search import Searcher, search
from reasonjax.tasks.task import Task, Verdict
from reasonjax.text.markers import END_OBSERVATION, MARKERS, OBSERVATION, without_thought_markers


@dataclass(frozen=True)
class Answer:
    text: str  # for the user
    thinking: str  # with any calls and observations
    completion: Completion


class Chat:
    """With an `episode`, the model can act; it then needs `model.with_markers`."""

    def __init__(
        self,
        model: Model,
        sampling: Sampling,
        key: jax.Array,
        system: str | None = None,
        episode: Episode | None = None,
    ) -> None:
        self.model, self._sampling, self._key, self._episode = model, sampling, key, episode
        self.messages = [{"role": "system", "content": system}] if system else []
        self._tokens: list[int] = []  # of a conversation with actions, as they were sampled
        self._cache: PrefixCache | None = None

    def say(self, message: str, show: Callable[[str, str], None] | None = None) -> Answer:
        """`show` hears the whole reply so far and the answer so far, after every token."""
        prompt, self._cache = self._prompt(message), self._cache or PrefixCache(self.model)
        if self._episode:
            script = converse(scripts.Reply(self.model, prompt), self._episode, self._sampling)
        else:
            script = reply_to(self.model, prompt, self._sampling)

        def watch(tokens: list[int]) -> None:
            assert show is not None
            own = tokens[len(prompt) :]
            show(self._settled(self.model.tokenizer.decode(own)), self._answer(own, self._settled))

        key = jax.random.fold_in(self._key, len(self.messages))
        [completion] = run_coroutines(
            self.model, [script], key, self._cache, watch if show else None
        )
        self._tokens = prompt + completion.tokens.tolist()
        return self._ended(message, completion)

    def search(self, message: str, searcher: Searcher, strategy: Strategy, samples: int) -> Answer:
        """`searcher` needs the task `OPEN_QUESTIONS`."""
        problem = Problem([*self.messages, {"role": "user", "content": message}], answer="")
        searcher = replace(searcher, key=jax.random.fold_in(self._key, len(self.messages)))
        [found] = search(searcher, [problem], strategy, samples)
        return self._ended(message, found.chosen.completion)

    def _prompt(self, message: str) -> list[int]:
        """Earlier thoughts are left out, as reasoning models expect, unless they held actions."""
        tokenizer, room = self.model.tokenizer, self._sampling.room
        if not (self._episode and self._tokens):
            asked = Problem([*self.messages, {"role": "user", "content": message}])
            return encode_prompts(self.model, [asked], room)[0]
        prompt = tokenizer.ended(self._tokens) + tokenizer.follow_up(message)
        if len(prompt) + room > (context := self.model.params.spec.context):
            raise UserError(f"The conversation has filled the model's context of {context} tokens.")
        return prompt

    def _ended(self, message: str, completion: Completion) -> Answer:
        thinking, text = parts_of(self.model.tokenizer, completion.text, self._sampling)
        if self._episode:
            text = self._answer(
                completion.tokens.tolist(), lambda text: cut(text, self._sampling.stop)
            )
            thinking = without_thought_markers(completion.text.rstrip().removesuffix(text)).strip()
        self.messages += [
            {"role": "user", "content": message},
            {"role": "assistant", "content": text},
        ]
        return Answer(text, thinking, completion)

    def _answer(self, tokens: Sequence[int], trim: Callable[[str], str]) -> str:
        tokenizer = self.model.tokenizer
        if self._episode:  # an observation is found by its markers' ids, which no text can forge
            turns = {tokenizer.token(OBSERVATION): 1, tokenizer.token(END_OBSERVATION): 0}
            inside = itertools.accumulate(tokens, lambda was, one: turns.get(one, was), initial=0)
            tokens = [
                one
                for one, was in zip(tokens, inside, strict=False)
                if not was and one not in turns
            ]
        text = tokenizer.decode(tokens)
        return parts_of(
            tokenizer, trim(without_calls(text) if self._episode else text), self._sampling
        ).answer

    def _settled(self, text: str) -> str:
        """Without an end that the next tokens may turn into a marker, a stop or a character."""
        text = cut(text, self._sampling.stop).rstrip("\ufffd")
        words = (*self._sampling.stop, *MARKERS, "<think>", "</think>")
        begun = (
            size for word in words for size in range(1, len(word)) if text.endswith(word[:size])
        )
        return text[: len(text) - max(begun, default=0)].rstrip()


def _read(problems: Sequence[Problem], responses: Sequence[str]) -> list[Verdict]:
    """With no reference, equal numbers or formulas vote together, and otherwise equal texts."""
    grades = grading.grade(responses, ["0"] * len(responses))
    pairs = zip(grades, responses, strict=True)
    return [Verdict("ungraded", grade.answer or text.strip() or None) for grade, text in pairs]


OPEN_QUESTIONS = Task("a question with no reference", (), (), _read)
