"""From logits to tokens. Sampling parameters are arrays, so one program serves every request."""

import jax
import jax.numpy as jnp

from reasonjax.sampler.inputs import SamplingMetadata

_BLOCK_SIZE = 128


def sample_tokens(
    logits: jax.Array, keys: jax.Array, sampling: SamplingMetadata
) -> tuple[jax.Array, jax.Array]:
    """Return a token for each row of `logits`, and its log-prob before top-k and top-p.

    `logits` is `[..., vocab_size]`. `keys` and the fields of `sampling` broadcast to `[...]`. At a
    temperature of 0 the token is the likeliest one, and its log-prob is that at temperature 1.
    """
    temperature, top_k, top_p = (jnp.broadcast_to(field, logits.shape[:-1]) for field in sampling)
    is_greedy = temperature == 0
    block_size = min(_BLOCK_SIZE, logits.shape[-1])
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % block_size)]
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf)
    blocks = blocks.reshape(*logits.shape[:-1], -1, block_size)
    block_max = blocks.max(-1)
    max_logit, divisor = block_max.max(-1), jnp.where(is_greedy, 1, temperature)

    def compute_mass(blocks: jax.Array) -> jax.Array:
        return jnp.exp((blocks - max_logit[..., None, None]) / divisor[..., None, None])

    def apply_filters() -> tuple[jax.Array, jax.Array]:
        mass = compute_mass(blocks)
        threshold = find_mass_threshold(mass.reshape(*top_k.shape, -1), top_k, top_p)
        return threshold, jnp.sum(mass, -1, where=mass >= threshold[..., None, None])

    block_mass = compute_mass(blocks).sum(-1)
    threshold, kept_block_mass = jax.lax.cond(
        jnp.any((top_k > 0) | (top_p < 1)),
        apply_filters,
        lambda: (jnp.zeros_like(max_logit), block_mass),
    )
    # Drawing a block, and then a token in it, needs far fewer random numbers.
    keys = jnp.broadcast_to(keys, is_greedy.shape)
    block_noise, token_noise = _draw_gumbel_noise(keys, *blocks.shape[-2:])
    block_scores = jnp.where(
        is_greedy[..., None], block_max, jnp.log(kept_block_mass) + block_noise
    )
    block_index = _find_argmax(block_scores)
    block = jnp.take_along_axis(blocks, block_index[..., None, None], axis=-2)
    mass, block = compute_mass(block)[..., 0, :], block[..., 0, :]
    # Rounding in this second evaluation must not put the whole block below the threshold.
    threshold = jnp.minimum(threshold, mass.max(-1))[..., None]
    scores = jnp.where(mass >= threshold, jnp.log(mass) + token_noise, -jnp.inf)
    offset = _find_argmax(jnp.where(is_greedy[..., None], block, scores))
    logit = jnp.take_along_axis(block, offset[..., None], axis=-1)[..., 0]
    logprob = (logit - max_logit) / divisor - jnp.log(block_mass.sum(-1))
    return block_index * block_size + offset, logprob


def find_mass_threshold(mass: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Return the smallest mass that survives top-k and then top-p. Ties at the edge all stay.

    `mass` is `[..., vocab_size]` and at most 1. `top_k` of 0 and `top_p` of 1 keep everything.
    """

    def find_threshold(
        is_enabled: jax.Array, mass: jax.Array, weights: jax.Array, target: jax.Array
    ) -> jax.Array:
        return jax.lax.cond(
            jnp.any(is_enabled),
            lambda: jnp.where(is_enabled, _bisect_mass(mass, weights, target), 0),
            lambda: jnp.zeros(target.shape),
        )

    threshold = find_threshold(top_k > 0, mass, jnp.ones_like(mass), top_k)
    mass = jnp.where(mass >= threshold[..., None], mass, 0)
    return jnp.maximum(threshold, find_threshold(top_p < 1, mass, mass, top_p * mass.sum(-1)))


def _bisect_mass(mass: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """Return the largest threshold at which the masses that reach it have `weights` of `target`.

    Non-negative floats are ordered like their bits, so it is found a bit at a time, with no sort.
    """
    bits = jax.lax.bitcast_convert_type(mass, jnp.int32)

    def refine(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - index))
        total = jnp.sum(weights, -1, where=bits >= higher[..., None])
        return jnp.where(total >= target, higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.zeros(target.shape, jnp.int32))
    return jax.lax.bitcast_convert_type(threshold, jnp.float32)


def _find_argmax(scores: jax.Array) -> jax.Array:
    """`argmax` by two plain reductions, which a CPU vectorizes, unlike a reduction of pairs."""
    size = scores.shape[-1]
    indices = jnp.where(scores == scores.max(-1, keepdims=True), jnp.arange(size), size)
    return indices.min(-1) % size


def _draw_gumbel_noise(keys: jax.Array, block_count: int, block_size: int) -> list[jax.Array]:
    def draw_noise(key: jax.Array) -> list[jax.Array]:
        if block_count == 1:
            return [jnp.zeros(1), jax.random.gumbel(key, (block_size,))]
        block_key, token_key = jax.random.split(key)
        return [
            jax.random.gumbel(block_key, (block_count,)),
            jax.random.gumbel(token_key, (block_size,)),
        ]

    for _ in keys.shape:
        draw_noise = jax.vmap(draw_noise)
    return draw_noise(keys)
