"""Think, then answer, with the thought's length held within bounds (Muennighoff et al. 2025)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from reasonjax.errors import UserError
from reasonjax.sampler.scripts import Reply, Script
from reasonjax.sampler.types import Sampling, StopReason
from reasonjax.text.markers import END_THINK, THINK, Parts, split_thought
from reasonjax.text.tokenizer import Tokenizer

# It adds up to so many sampled tokens to a reply: `Reply.draw`, or one that also runs actions.
type Writer = Callable[[Sampling, int], Script[StopReason]]

_ANSWER = "####"


class Style(NamedTuple):
    """How a model marks its thought."""

    opener: str
    closer: str
    after_opener: str = ""
    after_closer: str = ""

    @property
    def openers(self) -> tuple[str, ...]:
        """A model may write either kind of marker, whichever it was given."""
        return (THINK, "<think>") if self.opener else ()

    @property
    def closers(self) -> tuple[str, ...]:
        return (END_THINK, "</think>") if self.opener else (self.closer,)


def style_of(tokenizer: Tokenizer) -> Style:
    """A model that has no markers and cannot chat thinks until its answer's `####`."""
    if tokenizer.has_token(THINK) and not tokenizer.has_token("</think>"):
        return Style(THINK, END_THINK)
    if tokenizer.has_token("</think>") or tokenizer.is_chat:
        return Style("<think>", "</think>", "\n", "\n\n")
    if tokenizer.spells(f"\n{_ANSWER}"):
        return Style("", _ANSWER)
    raise UserError(
        "This model has no way to mark the end of a thought. Drop --think-budget and "
        "--think-minimum, or first teach it the markers: reasonjax train sft --traces."
    )


def parts_of(tokenizer: Tokenizer, text: str, sampling: Sampling) -> Parts:
    """The thinking and the answer of a reply that was sampled so."""
    if sampling.thought_limit is not None and not style_of(tokenizer).opener:
        thinking, marker, answer = text.partition(_ANSWER)
        return Parts(thinking.strip(), marker + answer)
    return split_thought(text, opened=tokenizer.opens_thought)


def think(reply: Reply, sampling: Sampling, write: Writer) -> Script[tuple[StopReason, int | None]]:
    """One turn; gives how it ended and, under a budget, how many tokens its thought has."""
    if sampling.thought_limit is None:
        return (yield from write(sampling, sampling.max_tokens)), None
    style = style_of(reply.tokenizer)
    if not reply.tokenizer.opens_thought:
        reply.give(reply.tokenizer.more(style.opener + style.after_opener))
    used = yield from _thought(reply, style, sampling, write)
    # A second thought would escape the budget.
    stop = (*sampling.stop, *style.openers)
    answering = dataclasses.replace(sampling, stop=stop, think_budget=None, think_minimum=0)
    return (yield from write(answering, sampling.max_tokens)), used


def _thought(reply: Reply, style: Style, sampling: Sampling, write: Writer) -> Script[int]:
    """Write it and close it. One that ends too soon is made to go on with "Wait"."""
    tokenizer, budget, start = reply.tokenizer, sampling.thought_limit or 0, len(reply.tokens)
    thinking = Sampling(
        max(budget, 1),
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        style.closers,
    )
    wait, used = tokenizer.more("Wait" if tokenizer.spells("Wait") else "\n"), 0
    while used < budget:
        before = reply.sampled
        reason = yield from write(thinking, budget - used)
        ending = {"length": 0, "end": 1}.get(reason, _closer_tokens(reply, style))
        used += reply.sampled - before - ending
        if reason == "stop" and used >= sampling.think_minimum:
            return used
        if ending:
            reply.take_back(ending)
        if reason == "length" or used >= sampling.think_minimum:
            break
        reply.give(wait[: budget - used])
        used += len(wait[: budget - used])
    is_in_a_line = reply.text_from(start)[-1:] not in "\n"
    reply.give(tokenizer.more("\n" * is_in_a_line + style.closer + style.after_closer))
    return used


def _closer_tokens(reply: Reply, style: Style) -> int:
    """How many last tokens spell the closer, which has a byte or more in each."""
    for count in range(1, min(len(END_THINK), len(reply.tokens)) + 1):
        if style.closers[-1] in reply.text_from(-count):
            return count
    return 0
