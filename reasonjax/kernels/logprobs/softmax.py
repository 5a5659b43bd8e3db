"""The mathematics of one block of logits, which the XLA and the Pallas versions both run.

A block is [words, tokens] and a value per token is [1, tokens]: on a TPU, tokens then lie along
the lanes, and a sum over words is a sum of whole registers. Below, z is the policy's logits and
p their softmax; z' and q are the reference's. Lists hold the policy, then the reference if any.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from reasonjax.kernels.logprobs.blocks import Blocks

# The logit of a word that does not exist. It is finite so that a weight of zero cancels it.
MASKED = -1e20


class Options(NamedTuple):
    """What is fixed at compile time."""

    temperature: float
    cap: float | None
    implementation: str
    blocks: Blocks


class Factors(NamedTuple):
    """A model's logits, before they are multiplied out."""

    hidden: Array  # [tokens, width]
    head: Array  # [words, width]


class Sums(NamedTuple):
    """One model's running sums over the words so far, relative to the largest logit among them."""

    peak: Array  # max z
    total: Array  # sum exp(z - peak)
    picked: Array  # z[target], or 0 until the target has come by
    moment: Array  # sum exp(z - peak) (z - peak); for the reference, sum exp(z - peak) (z - z')


class Summary(NamedTuple):
    """What is known per token about the softmax over a set of words."""

    normaliser: Array  # log sum exp z
    picked: Array
    entropy: Array
    ref_normaliser: Array | None = None
    ref_picked: Array | None = None
    kl: Array | None = None


def multiply(hidden: Array, head: Array) -> Array:
    """float32[words, tokens]"""
    return lax.dot_general(head, hidden, (((1,), (1,)), ((), ())), preferred_element_type="float32")


def no_sums(tokens: int) -> Sums:
    zero = jnp.zeros((1, tokens), jnp.float32)
    return Sums(zero + MASKED, zero, zero, zero)


def add_block(
    sums: list[Sums], products: list[Array], targets: Array, words: Array, options: Options
) -> list[Sums]:
    """Extend the sums by a block, of which the first `words` rows exist.

    `targets` count from the block's first row, and may lie outside it.
    """
    row = lax.broadcasted_iota(jnp.int32, products[0].shape, 0)
    logits = [jnp.where(row < words, _scale(product, options), MASKED) for product in products]
    peaks = [
        jnp.maximum(old.peak, z.max(0, keepdims=True)) for old, z in zip(sums, logits, strict=True)
    ]
    decays = [jnp.exp(old.peak - peak) for old, peak in zip(sums, peaks, strict=True)]
    masses = [jnp.exp(z - peak) for z, peak in zip(logits, peaks, strict=True)]

    def extend(model: int, old_moment: Array, term: Array) -> Sums:
        return Sums(
            peaks[model],
            decays[model] * sums[model].total + _sum(masses[model]),
            sums[model].picked + _sum(jnp.where(row == targets, logits[model], 0)),
            decays[0] * old_moment + _sum(masses[0] * term),
        )

    recentred = sums[0].moment + (sums[0].peak - peaks[0]) * sums[0].total
    policy = extend(0, recentred, logits[0] - peaks[0])
    if len(sums) == 1:
        return [policy]
    return [policy, extend(1, sums[1].moment, logits[0] - logits[1])]


def summarise(policy: Sums, reference: Sums | None = None) -> Summary:
    """H = log total - E_p[z - peak], and KL = E_p[z - z'] - (normaliser - normaliser')."""
    log_total = jnp.log(policy.total)
    own = policy.peak + log_total, policy.picked, log_total - policy.moment / policy.total
    if reference is None:
        return Summary(*own)
    ref_log_total = jnp.log(reference.total)
    shift = (policy.peak - reference.peak) + (log_total - ref_log_total)
    kl = reference.moment / policy.total - shift
    return Summary(*own, reference.peak + ref_log_total, reference.picked, kl)


def merge(parts: Summary) -> Summary:
    """The summary of disjoint sets of words, from theirs stacked along the first axis.

    With w the probability of each set, the chain rules are
    H = sum w (H_part - log w) and KL = sum w (KL_part + log w - log w').
    """
    log_share = jax.nn.log_softmax(parts.normaliser, 0)
    share = jnp.exp(log_share)
    entropy = (share * (parts.entropy - log_share)).sum(0)
    own = jax.nn.logsumexp(parts.normaliser, 0), parts.picked.sum(0), entropy
    if parts.ref_normaliser is None or parts.ref_picked is None or parts.kl is None:
        return Summary(*own)
    kl = (share * (parts.kl + (log_share - jax.nn.log_softmax(parts.ref_normaliser, 0)))).sum(0)
    return Summary(*own, jax.nn.logsumexp(parts.ref_normaliser, 0), parts.ref_picked.sum(0), kl)


def block_slopes(
    products: list[Array],
    targets: Array,
    words: Array,
    summary: Summary,
    cotangent: Summary,
    options: Options,
) -> Array:
    """The loss's gradient with respect to the policy's block of products.

    d normaliser / dz = p              d picked / dz = [word == target]
    d H / dz = -p (log p + H)          d KL / dz = p (log p - log q - KL)
    """
    row = lax.broadcasted_iota(jnp.int32, products[0].shape, 0)
    logp = _scale(products[0], options) - summary.normaliser
    weight = cotangent.normaliser - cotangent.entropy * (logp + summary.entropy)
    if len(products) > 1:
        assert summary.ref_normaliser is not None and cotangent.kl is not None
        assert summary.kl is not None
        logq = _scale(products[1], options) - summary.ref_normaliser
        weight += (logp - logq - summary.kl) * cotangent.kl
    slopes = jnp.exp(logp) * weight + jnp.where(row == targets, cotangent.picked, 0)
    if options.cap is not None:
        slopes *= 1 - jnp.square(jnp.tanh(products[0] * (1 / options.cap)))
    return jnp.where(row < words, slopes * (1 / options.temperature), 0)


def _scale(product: Array, options: Options) -> Array:
    if options.cap is not None:
        product = options.cap * jnp.tanh(product * (1 / options.cap))
    return product * (1 / options.temperature)


def _sum(block: Array) -> Array:
    return block.sum(0, keepdims=True)
