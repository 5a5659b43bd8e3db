"""Sample short continuations after every token of packed rows at once, inside a program."""

import jax
import jax.numpy as jnp

from reasonjax.batch import Rows
from reasonjax.nn.branches import Growth, extend_branches, start_branches
from reasonjax.nn.params import Params
from reasonjax.nn.transformer import output_logits
from reasonjax.sampler.inputs import SamplingMetadata
from reasonjax.sampler.token_sampling import sample_tokens
from reasonjax.sampler.types import Sampling
from reasonjax.sharding.axes import constrain


def sample_branches(
    params: Params,
    rows: Rows,
    parent: jax.Array,
    seeds: jax.Array,
    *,
    first: int,
    count: int,
    sampling: Sampling,
) -> tuple[jax.Array, jax.Array]:
    """`count` continuations of each `parent` followed by the token `first`, and their log-probs.

    Both are `[rows, slots, count, max_tokens]`: nothing ends a branch early. Each slot has its own
    seed, so packing and layout do not change what is drawn. The rows are computed once.
    """
    shape, depth = (*parent.shape, count, sampling.max_tokens), sampling.max_tokens
    keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed), count))(seeds.ravel())
    keys, parent = keys.reshape(len(parent), -1), jnp.repeat(parent, count, axis=1)
    metadata = SamplingMetadata(sampling.temperature, sampling.top_k, sampling.top_p)

    def advance(
        state: tuple[jax.Array, Growth], index: jax.Array
    ) -> tuple[tuple[jax.Array, Growth], tuple[jax.Array, jax.Array]]:
        tokens, growth = state
        hidden, growth = extend_branches(params, growth, tokens, index)
        logits = constrain(output_logits(params, hidden), "rows", "length")
        token_keys = jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, index)))(keys)
        tokens, logprobs = sample_tokens(logits, token_keys, metadata)
        return (tokens, growth), (tokens, logprobs)

    start = jnp.full_like(parent, first), start_branches(params, rows, parent, depth)
    _, drawn = jax.lax.scan(advance, start, jnp.arange(depth))
    tokens, logprobs = (jnp.moveaxis(one, 0, -1).reshape(shape) for one in drawn)
    return tokens, logprobs
