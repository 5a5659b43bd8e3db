"""Which keys a query sees, and which blocks of keys can therefore be skipped."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class TreeMask(NamedTuple):
    """The trees in whole rows of keys, and the stretch of those rows that the queries cover."""

    end: jax.Array  # int32[rows, keys]
    position: jax.Array  # int32[rows, keys]
    query_position: jax.Array  # int32[rows, queries]
    offset: jax.Array  # int32[], the first query's index in the row
    window: jax.Array | None  # int32[]


def attends(
    i: jax.Array, j: jax.Array, end: jax.Array, distance: jax.Array, window: jax.Array | None
) -> jax.Array:
    """Whether token i sees token j, given end[j] and position[i] - position[j]."""
    descends = (j <= i) & (i < end)
    return descends if window is None else descends & (distance < window)


def needed_blocks(mask: TreeMask, query_block: int, key_block: int) -> jax.Array:
    """bool[rows, query blocks, key blocks]: false only where no query sees any key."""
    first = mask.offset + jnp.arange(0, mask.query_position.shape[1], query_block)[:, None]
    j = jnp.arange(0, mask.end.shape[1], key_block)
    end = _split(mask.end, key_block).max(-1)[:, None]
    needed = (j < first + query_block) & (first < end)
    if mask.window is None:
        return needed
    shallowest = _split(mask.query_position, query_block).min(-1)[:, :, None]
    deepest = _split(mask.position, key_block).max(-1)[:, None]
    return needed & (shallowest - deepest < mask.window)


def _split(array: jax.Array, block: int) -> jax.Array:
    """[rows, blocks, block]. Repeating the last value changes no block's least or greatest."""
    return pad_length(array, block, mode="edge").reshape(array.shape[0], -1, block)


def pad_length(array: jax.Array, multiple: int, mode: str = "constant") -> jax.Array:
    """Pad [rows, length, ...] to a multiple of tokens. No query sees a key whose `end` is zero."""
    extra = -array.shape[1] % multiple
    if not extra:
        return array
    return jnp.pad(array, [(0, 0), (0, extra)] + [(0, 0)] * (array.ndim - 2), mode=mode)


def true_indices(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices where bool[n] is true, in order and followed by n, and how many there are."""
    size = flags.shape[0]
    rank = jnp.cumsum(flags, dtype=jnp.int32)
    slots = jnp.where(flags, rank - 1, size)
    return jnp.full(size, size).at[slots].set(jnp.arange(size), mode="drop"), rank[-1]
