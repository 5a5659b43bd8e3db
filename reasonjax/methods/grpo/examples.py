"""From scored groups to the batches of a step's updates."""

import dataclasses
from typing import NamedTuple

import numpy as np

from reasonjax import forward
from reasonjax.batch import Example
from reasonjax.errors import UserError
from reasonjax.loop import Step
from reasonjax.methods.grpo.credit import Credit, credit, outcome_parts, segment_advantages
from reasonjax.methods.grpo.settings import GrpoSettings
from reasonjax.objectives.groups import token_weights
from reasonjax.rewards.combine import Part
from reasonjax.rewards.scored import Scored
from reasonjax.sampler import Completion
from reasonjax.text.steps import step_ends


class Samples(NamedTuple):
    """What is known of groups before they are scored. Arrays are `[prompts, group]`."""

    prompts: list[list[int]]
    groups: list[list[Completion]]
    lengths: np.ndarray
    counted: np.ndarray

    def example(self, at: int, member: int, **values: np.ndarray | float) -> Example:
        one = self.groups[at][member]
        return Example.continuation(
            self.prompts[at], one.tokens, one.given, sampled_logprob=one.logprobs, **values
        )


def samples_of(
    prompts: list[list[int]], groups: list[list[Completion]], settings: GrpoSettings
) -> Samples:
    lengths = np.array([[one.sampled for one in group] for group in groups])
    finished = np.array([[one.stop_reason != "length" for one in group] for group in groups])
    return Samples(prompts, groups, lengths, finished | (not settings.mask_truncated))


def assess(step: Step, scored: Scored, settings: GrpoSettings) -> tuple[Samples, Credit]:
    samples = samples_of(scored.rollout.prompts, scored.rollout.completions, settings)
    parts = outcome_parts(scored.values, samples.lengths, settings)
    if settings.kl and not settings.kl_in_loss:
        parts["kl"] = Part(-_log_ratios(step, samples, settings)[..., None], settings.kl)
    steps, correct = np.ones_like(samples.lengths), scored.rollout.correct
    if settings.supervision == "process":
        parts, steps = _in_pieces(parts, scored, "steps")
    found = credit(parts, correct, steps, samples.counted, settings)
    if settings.supervision == "segment":
        pieces = _in_pieces(parts, scored, "segments")
        found = found._replace(
            advantage=segment_advantages(*pieces, samples.counted, settings.baseline)
        )
    return samples, found


def _in_pieces(
    parts: dict[str, Part], scored: Scored, kind: str
) -> tuple[dict[str, Part], np.ndarray]:
    """The parts, with a value for each step or segment where a score has them; and their counts."""
    pieced = {name: all_ for name, all_ in scored.scores.items() if getattr(all_[0][0], kind)}
    if not pieced:
        needed = "a PRM" if kind == "steps" else "a consistency model"
        raise UserError(f"This --supervision needs a --reward that scores {kind}: {needed}.")
    for name, groups in pieced.items():
        pieces = [getattr(score, kind) for group in groups for score in group]
        counts = np.reshape(list(map(len, pieces)), (len(groups), -1))
        values = np.zeros((*counts.shape, counts.max()))
        values[np.arange(counts.max()) < counts[..., None]] = np.concatenate(pieces)
        parts = parts | {name: Part(values, parts[name].weight, by_step=True)}
    return parts, counts


def _log_ratios(step: Step, samples: Samples, settings: GrpoSettings) -> np.ndarray:
    """log pi(y) - log pi_ref(y) of each sample."""
    assert step.reference is not None
    examples = [samples.example(*place) for place in np.ndindex(samples.lengths.shape)]
    theirs = map(np.sum, forward.logprobs(step.reference, examples, settings.temperature))
    ours = [one.logprobs.sum() for group in samples.groups for one in group]
    return np.subtract(ours, list(theirs), dtype=np.float64).reshape(samples.lengths.shape)


def updates(
    step: Step, samples: Samples, advantage: np.ndarray, settings: GrpoSettings
) -> list[list[Example]]:
    """Each update takes whole groups, so that they still share their prompts."""
    shares = np.array_split(np.arange(len(advantage)), min(settings.updates, len(advantage)))
    batches = [_batch(step, samples, advantage, share, settings) for share in shares]
    if settings.epochs == 1:
        return [batches[0], *_with_old_logprobs(step, batches[1:], settings)]
    return [batches[0], *(_with_old_logprobs(step, batches, settings) * settings.epochs)[1:]]


def _with_old_logprobs(
    step: Step, batches: list[list[Example]], settings: GrpoSettings
) -> list[list[Example]]:
    """From the trainer's own pass: in bfloat16, the sampler's would look like a policy change."""
    examples = [example for batch in batches for example in batch]
    olds = iter(forward.logprobs(step.model, examples, settings.temperature))
    return [
        [dataclasses.replace(one, values=one.values | {"old_logprob": next(olds)}) for one in batch]
        for batch in batches
    ]


def _batch(
    step: Step, samples: Samples, advantage: np.ndarray, share: np.ndarray, settings: GrpoSettings
) -> list[Example]:
    """Those of the samples of the groups in `share` that have a gradient."""
    counted = samples.counted & np.isin(np.arange(len(advantage)), share)[:, None]
    weight = token_weights(samples.lengths, counted, settings.normaliser, settings.longest)
    needed = counted & (advantage.any(axis=2) | (settings.kl_in_loss > 0))
    needed[share[0], 0] |= not needed.any()  # a step with no gradient still moves the optimiser
    return [
        samples.example(
            at,
            member,
            weight=weight[at, member],
            advantage=_by_token(step, samples.groups[at][member], advantage[at, member], settings),
            sample=number,
        )
        for number, (at, member) in enumerate(np.argwhere(needed).tolist(), 1)
    ]


def _by_token(
    step: Step, completion: Completion, by_step: np.ndarray, settings: GrpoSettings
) -> np.ndarray:
    if len(by_step) == 1:
        return by_step[0]
    ends = list(completion.segment_ends)
    if settings.supervision == "process":
        ends = step_ends(step.model.tokenizer, completion.tokens, completion.text)
    return np.repeat(by_step[: len(ends)], np.diff(ends, prepend=0))
