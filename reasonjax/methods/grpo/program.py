"""Several whole steps as one XLA program: sample, reward, form advantages and update.

It calls what the host calls. Only the packing differs, since shapes are fixed before sampling:
a group is one row, with room for each sample to reach the limit.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reasonjax import update
from reasonjax.batch import Array, Batch, Rows
from reasonjax.methods.grpo.credit import credit, outcome_parts
from reasonjax.methods.grpo.loss import GrpoLoss
from reasonjax.methods.grpo.settings import GrpoSettings
from reasonjax.nn.params import Params, frozen_copy
from reasonjax.objectives.groups import token_weights
from reasonjax.rewards.on_device import DeviceReward, Groups
from reasonjax.sampler.static_rollout import RolloutPlan, SampleBatch, StaticRollout
from reasonjax.sharding.axes import constrain, shards


class Given(NamedTuple):
    """One step's inputs."""

    prompts: Array  # [prompts, positions]
    lengths: Array  # [prompts]
    answers: Array  # [prompts, bytes], padded with -1
    rollout_plan: RolloutPlan
    learning_rate: Array


class Outcome(NamedTuple):
    samples: SampleBatch
    rewards: list[jax.Array]
    metrics: dict[str, jax.Array]


class Fixed(NamedTuple):
    """What the steps only read."""

    frozen: Params  # without its trainable fields
    reference: Params | None
    rewards: list[DeviceReward]
    checker: DeviceReward | None  # where ranking needs to know the right answers
    automaton: jax.Array


@partial(jax.jit, static_argnames=("names", "settings"), donate_argnames="changing")
def run_steps(
    changing: tuple[Any, Any],
    fixed: Fixed,
    given: Given,
    count: jax.Array,
    *,
    names: tuple[str, ...],
    settings: GrpoSettings,
) -> tuple[tuple[Any, Any], Outcome]:
    """Advance (trainable fields, moments) through the first `count` steps stacked in `given`."""

    def step(changing: tuple[Any, Any], at: jax.Array | int) -> tuple[tuple[Any, Any], Outcome]:
        return _step(*changing, fixed, jax.tree.map(lambda one: one[at], given), names, settings)

    def body(at: jax.Array, carried: Any) -> Any:
        changed, outcome = step(carried[0], at)
        return changed, jax.tree.map(lambda all_, one: all_.at[at].set(one), carried[1], outcome)

    shapes = jax.eval_shape(step, changing, jnp.int32(0))[1]
    blank = jax.tree.map(lambda one: jnp.zeros((len(given.lengths), *one.shape), one.dtype), shapes)
    return jax.lax.fori_loop(0, count, body, (changing, blank))


@partial(jax.jit, static_argnames=("names", "settings"))
def _step(
    trainable: Any,
    moments: Any,
    fixed: Fixed,
    given: Given,
    names: tuple[str, ...],
    settings: GrpoSettings,
) -> tuple[tuple[Any, Any], Outcome]:
    params = fixed.frozen.with_trainable(trainable)
    rollout = create_rollout(params, given.prompts.shape, settings)
    samples = rollout.run(frozen_copy(params), given.rollout_plan, fixed.automaton)
    rows, index = _trees(given, samples)
    last = jnp.take_along_axis(index, samples.lengths[..., None] - 1, axis=2)[..., 0]
    groups = Groups(rows, last, samples.tokens, samples.lengths, samples.ended, given.answers)
    rewards = [reward(groups) for reward in fixed.rewards]
    parts = outcome_parts(dict(zip(names, rewards, strict=True)), samples.lengths, settings)
    counted = groups.finished | (not settings.mask_truncated)
    correct = fixed.checker(groups) if fixed.checker else None
    advantage, measured = credit(parts, correct, jnp.ones_like(last), counted, settings)
    batch = _batch(given, samples, rows, index, advantage, counted, settings)
    sums = _gradients(params, fixed.reference, batch, settings)
    trainable, moments, metrics = update.apply(
        params, moments, sums, given.learning_rate, optimiser=settings.optimiser
    )
    return (trainable, moments), Outcome(samples, rewards, metrics | measured)


def create_rollout(
    params: Params, prompt_shape: tuple[int, ...], settings: GrpoSettings
) -> StaticRollout:
    """Return the rollout of `[prompts, positions]` on the current mesh."""
    sampling, share = settings.sampling(settings.temperature), prompt_shape[0] // shards("rows")
    return StaticRollout.create(params, (share, prompt_shape[1]), settings.group_size, sampling)


def _trees(given: Given, samples: SampleBatch) -> tuple[Rows, jax.Array]:
    """A row for each group, and where in it each sampled token lies."""
    (count, group, limit), positions = samples.tokens.shape, given.prompts.shape[1]
    at, lengths, own = jnp.arange(positions), given.lengths[:, None], jnp.arange(limit)
    index = positions + jnp.arange(group * limit).reshape(group, limit)

    def joined(prompt: jax.Array, answers: jax.Array) -> jax.Array:
        answers = jnp.broadcast_to(answers, samples.tokens.shape).reshape(count, -1)
        row = jnp.concatenate([jnp.broadcast_to(prompt, (count, positions)), answers], axis=1)
        return constrain(row, "rows", "length")

    prompt_ends = jnp.where(at < lengths, positions + group * limit, at + 1)
    own_ends = jnp.maximum(index[:, :1] + samples.lengths[..., None], index + 1)
    tokens, position = joined(given.prompts, samples.tokens), joined(at, lengths[..., None] + own)
    rows = Rows(tokens, position, joined(prompt_ends, own_ends))
    return rows, jnp.broadcast_to(index, samples.tokens.shape)


def _batch(
    given: Given,
    samples: SampleBatch,
    rows: Rows,
    index: jax.Array,
    advantage: jax.Array,
    counted: jax.Array,
    settings: GrpoSettings,
) -> Batch:
    limit = samples.tokens.shape[2]
    weight = token_weights(samples.lengths, counted, settings.normaliser, limit)[..., None]
    drawn = jnp.arange(limit) < samples.lengths[..., None]
    needed = drawn & ((advantage != 0) | (settings.kl_in_loss > 0))
    values = {
        "target": samples.tokens,
        "weight": jnp.where(needed, weight, 0),
        "advantage": advantage,
        "sampled_logprob": samples.logprobs,
        "sample": jnp.where(drawn, jnp.arange(weight.size).reshape(weight.shape) + 1, 0),
    }
    parent = (index - 1).at[:, :, 0].set(given.lengths[:, None] - 1)

    def flat(terms: jax.Array) -> jax.Array:
        return jnp.broadcast_to(terms, index.shape).reshape(len(index), -1)

    return Batch(rows, flat(parent), jax.tree.map(flat, values))


def _gradients(
    params: Params, reference: Params | None, batch: Batch, settings: GrpoSettings
) -> update.Sums:
    """Micro-batches of the groups that have a gradient. The others are never computed."""
    needed, size = batch.values["weight"].any(axis=1), settings.rows_per_device * shards("rows")
    order = jnp.pad(jnp.argsort(~needed), (0, size))

    def add_gradients(index: jax.Array, accumulator: Any) -> tuple[Any, dict[str, jax.Array]]:
        rows = index * size + jnp.arange(size)
        part = jax.tree.map(lambda array: constrain(array[order[rows]], "rows", "length"), batch)
        part.values["weight"] *= rows[:, None] < needed.sum()
        return update.add_gradients(
            accumulator, params, reference, part, loss=GrpoLoss.of(settings)
        )

    def add_micro_batch(index: jax.Array, totals: Any) -> Any:
        accumulator, measures = add_gradients(index, totals[0])
        return accumulator, update.merge_measures(totals[1], measures)

    accumulator = update.create_accumulator(params)
    measures = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(add_gradients, jnp.int32(0), accumulator)[1]
    )
    count = -(-needed.sum() // size)
    accumulator, measures = jax.lax.fori_loop(0, count, add_micro_batch, (accumulator, measures))
    return update.Sums(update.reduce_gradients(accumulator, params), measures)
