"""Page-major attention in plain XLA.

A loop takes a block of reads at a time, attends within each page in one batched matmul, and merges
the results into each query's running softmax. The pool is never gathered by sequence.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from reasonjax.kernels.attention.softmax import MASKED, Scoring
from reasonjax.kernels.paged_attention.reads import PageReads, ReadFields, get_visibility

# Bytes of pages and scores in one iteration. A CPU keeps them in its cache; a GPU waits for the
# host at each iteration.
_CPU_BLOCK_BYTES, _ACCELERATOR_BLOCK_BYTES = 2**21, 2**27


class RunningSoftmax(NamedTuple):
    """Arrays are `[queries, kv_heads, group, 1 or head_dim]`."""

    running_max: jax.Array
    running_sum: jax.Array
    output: jax.Array


def attend(
    query: jax.Array,
    pages: jax.Array,
    positions: jax.Array,
    reads: tuple[PageReads, ...],
    window: jax.Array | None,
    scoring: Scoring,
) -> jax.Array:
    """Return one replica's output. Arrays are those of `paged_attention` without that axis."""
    grouped = query.reshape(len(query), pages.shape[1], -1, query.shape[-1])
    zero = jnp.zeros((*grouped.shape[:-1], 1))
    state = RunningSoftmax(zero + MASKED, zero, jnp.zeros(grouped.shape))
    for read_list in reads:
        state = _add_reads(state, grouped, pages, positions, read_list, window, scoring)
    output = state.output / jnp.where(state.running_sum > 0, state.running_sum, 1)
    return output.astype(query.dtype).reshape(query.shape)


def _add_reads(
    state: RunningSoftmax,
    query: jax.Array,
    pages: jax.Array,
    positions: jax.Array,
    reads: PageReads,
    window: jax.Array | None,
    scoring: Scoring,
) -> RunningSoftmax:
    (_, kv_heads, group, head_dim), page_size = query.shape, pages.shape[2]
    tile_size, capacity = reads.tile_size, reads.entries.shape[1]
    rows = tile_size * group
    read_bytes = 4 * kv_heads * (page_size * (2 * head_dim + rows) + 2 * rows * head_dim)
    block = min(_choose_block_size(read_bytes, len(query) // tile_size, tile_size), capacity)
    entries = jnp.pad(reads.entries, ((0, 0), (0, -capacity % block)))

    def to_tiles(array: jax.Array) -> jax.Array:
        tiles = array.reshape(-1, tile_size, *array.shape[1:]).swapaxes(1, 2)
        return tiles.reshape(-1, kv_heads, rows, array.shape[-1])

    def from_tiles(array: jax.Array) -> jax.Array:
        tiles = array.reshape(-1, kv_heads, tile_size, group, array.shape[-1]).swapaxes(1, 2)
        return tiles.reshape(-1, kv_heads, group, array.shape[-1])

    halves = slice(head_dim), slice(head_dim, None)  # gathered apart, which spares a second copy
    query_tiles = to_tiles(query)
    query_index = jnp.arange(rows)[:, None] // group
    position_tiles = jnp.repeat(positions, group).reshape(-1, 1, rows, 1)

    def add_block(index: jax.Array, state: RunningSoftmax) -> RunningSoftmax:
        block_entries = lax.dynamic_slice_in_dim(entries, index * block, block, axis=1)
        tile, page = block_entries[:2]
        fields = ReadFields(*block_entries[:, :, None, None, None])
        visible = get_visibility(
            fields, query_index, _take(position_tiles, tile), jnp.arange(page_size), window
        )
        keys, values = (_take(pages, (page, ..., half)) for half in halves)
        scores = scoring(_multiply("nkqd,nksd->nkqs", _take(query_tiles, tile), keys))
        scores = jnp.where(visible, scores, MASKED)
        running_max = state.running_max.at[tile].max(scores.max(-1, keepdims=True), **_IN_BOUNDS)
        weights = jnp.where(visible, jnp.exp(scores - _take(running_max, tile)), 0)
        decay = jnp.exp(state.running_max - running_max)
        output = _multiply("nkqs,nksd->nkqd", weights.astype(values.dtype), values)
        return RunningSoftmax(
            running_max,
            (decay * state.running_sum).at[tile].add(weights.sum(-1, keepdims=True), **_IN_BOUNDS),
            (decay * state.output).at[tile].add(output, **_IN_BOUNDS),
        )

    block_count = lax.div(reads.count + block - 1, block)
    state = lax.fori_loop(0, block_count, add_block, jax.tree.map(to_tiles, state))
    return jax.tree.map(from_tiles, state)


def _choose_block_size(read_bytes: int, tile_count: int, tile_size: int) -> int:
    """Return the reads in one iteration, a power of two. Padding costs as much as a read."""
    if jax.default_backend() != "cpu":
        limit = _ACCELERATOR_BLOCK_BYTES // read_bytes
    else:  # short sequences have only a read or two for each tile
        limit = min(_CPU_BLOCK_BYTES // read_bytes, max(tile_count, 8 if tile_size == 1 else 4))
    return 1 << max(limit.bit_length() - 1, 0)


_IN_BOUNDS: dict = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _take(array: jax.Array, indices: jax.Array | tuple) -> jax.Array:
    return array.at[indices].get(**_IN_BOUNDS)


def _multiply(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)
