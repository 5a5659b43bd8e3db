"""From named rewards to advantages. Arrays are NumPy's, or JAX's in a compiled step."""

from typing import NamedTuple

import numpy as np

from reasonjax.batch import Array
from reasonjax.methods.grpo.settings import GrpoSettings
from reasonjax.objectives.groups import Baseline, advantages, length_reward, step_advantages
from reasonjax.rewards.combine import Part, outranked, total, weighted


class Credit(NamedTuple):
    advantage: Array  # [prompts, group, steps], for the tokens of each step
    metrics: dict[str, Array]


def outcome_parts(
    values: dict[str, Array], lengths: Array, settings: GrpoSettings
) -> dict[str, Part]:
    """The scorers' `[prompts, group]` rewards with their weights, and the length reward."""
    parts = weighted(values, settings.reward_weight)
    if settings.length_cushion:
        penalty = length_reward(lengths, settings.longest, settings.length_cushion)
        parts["over-length"] = Part(penalty[..., None])
    return parts


def segment_advantages(
    parts: dict[str, Part], segments: Array, counted: Array, baseline: Baseline
) -> Array:
    """Each segment is set against those in its place in the group, and earns nothing from others.

    A part that is not by segment is set against the group's as a whole, and counts for them all.
    """

    def in_place(part: Part, at: int) -> Array:
        written = counted & (at < segments) if part.by_step else counted
        return part.weight * advantages(part.values[..., at * part.by_step], written, baseline)

    places = range(int(segments.max()))
    return np.stack([sum(in_place(part, at) for part in parts.values()) for at in places], axis=2)


def credit(
    parts: dict[str, Part], correct: Array, steps: Array, counted: Array, settings: GrpoSettings
) -> Credit:
    """`steps` is how many steps each sample has, and is 1 unless a part is by step."""

    def normalised(rewards: Array, by_step: bool = True) -> Array:
        return step_advantages(rewards, steps if by_step else 1, counted, settings.baseline)

    is_ranked = settings.combine == "outrank"
    reward = outranked(parts, correct) if is_ranked else total(parts.values(), steps)
    if settings.combine == "normalised":
        each = [one.weight * normalised(one.values, one.by_step) for one in parts.values()]
        advantage = sum(each[1:], start=each[0])
    else:
        advantage = normalised(reward)
    metrics = {f"reward/{name}": part.values.sum(axis=2).mean() for name, part in parts.items()}
    metrics["reward"] = reward.sum(axis=2).mean()
    metrics["informative_groups"] = advantage.any(axis=(1, 2)).mean()
    return Credit(advantage, metrics)
