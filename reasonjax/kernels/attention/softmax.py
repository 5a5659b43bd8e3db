"""The softmax of one tile of scores, forward and backward, for the XLA and Pallas versions alike.

Both follow FlashAttention (Dao et al., 2022): the forward pass keeps one log-sum-exp per query,
from which the backward pass computes each tile's weights again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# The score of a masked key. It is finite so that a running softmax that has met only masked keys
# holds no NaN; the first visible key then scales what it has summed to exactly zero.
MASKED = -1e30


class Scoring(NamedTuple):
    """score = cap * tanh(scale * q.k / cap), or scale * q.k without a cap."""

    scale: float
    cap: float | None

    def __call__(self, products: jax.Array) -> jax.Array:
        if self.cap is None:
            return self.scale * products
        return self.cap * jnp.tanh(self.scale / self.cap * products)

    def slope(self, scores: jax.Array) -> jax.Array | float:
        """d score / d q.k"""
        if self.cap is None:
            return self.scale
        return self.scale * (1 - jnp.square(scores / self.cap))


def extend(
    peak: jax.Array, total: jax.Array, scores: jax.Array, visible: jax.Array, axis: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Add a tile, with keys along `axis`, to a running total = sum(exp(score - peak)).

    Returns the new peak and total, the tile's exp(score - peak), and the factor by which
    everything summed so far must shrink.
    """
    scores = jnp.where(visible, scores, MASKED)
    new_peak = jnp.maximum(peak, scores.max(axis, keepdims=True))
    weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
    return new_peak, decay * total + weights.sum(axis, keepdims=True), weights, decay


def differentiate(
    products: jax.Array,
    visible: jax.Array,
    d_weights: jax.Array,
    logsumexp: jax.Array,
    delta: jax.Array,
    scoring: Scoring,
) -> tuple[jax.Array, jax.Array]:
    """A tile's weights, and the gradient of its products q.k.

    d_score = weight * (d_weight - delta), where delta = sum(weight * d_weight) = out . d_out.
    """
    scores = scoring(products)
    weights = jnp.where(visible, jnp.exp(scores - logsumexp), 0)
    return weights, weights * (d_weights - delta) * scoring.slope(scores)
