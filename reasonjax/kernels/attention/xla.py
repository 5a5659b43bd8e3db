"""Tree attention in plain XLA, with memory linear in the row.

A block of queries sees only itself and the ancestors of its first token. Those keys are gathered
token by token, a chunk at a time, so the work follows the trees however they fall across blocks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from reasonjax.kernels.attention import softmax
from reasonjax.kernels.attention.mask import (
    TreeMask,
    attends,
    needed_blocks,
    pad_length,
    true_indices,
)
from reasonjax.kernels.attention.softmax import MASKED, Scoring

type Arrays = tuple[jax.Array, ...]

# How many float32 scores a CPU works on at once: enough for its threads to share, and few enough
# to stay in its last cache.
CACHED_SCORES = 2**20


class Blocks(NamedTuple):
    """Blocks of queries that go through together, each with its own keys.

    Blocks are numbered along one row after another, and arrays are [blocks, size, heads, width].
    """

    first: jax.Array
    number: int
    in_row: int

    def slice(self, array: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(
            array, self.first, self.number, allow_negative_indices=False
        )

    def read(self, array: jax.Array, kv_heads: int) -> jax.Array:
        """[number, kv_heads, group * size, width]: heads that share keys share a matrix product."""
        return self.slice(array).swapaxes(1, 2).reshape(self.number, kv_heads, -1, array.shape[-1])

    def write(self, array: jax.Array, part: jax.Array) -> jax.Array:
        """The reverse of `read`."""
        part = part.reshape(self.number, -1, array.shape[1], array.shape[-1]).swapaxes(1, 2)
        return lax.dynamic_update_slice_in_dim(
            array, part.astype(array.dtype), self.first, 0, allow_negative_indices=False
        )


class Chunk(NamedTuple):
    """As many of the keys that each block sees as a block has tokens."""

    slots: jax.Array  # int32[number, kv_heads, size], into keys flattened to [-1, head_dim]
    key: jax.Array  # [number, kv_heads, size, head_dim]
    value: jax.Array
    visible: jax.Array  # bool[number, 1, group * size, size]


def _map_sequentially[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Under `vmap`, loop over the mapped axis. The last argument of `function` is static.

    A batched loop with a dynamic trip count would copy its whole state in every iteration.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        *arrays, static = arguments
        unbatched: Any = function
        return sequential_vmap(lambda *inputs: unbatched(*inputs, static))(*arrays)

    return cast(Callable[P, R], call)


@_map_sequentially
def forward(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: TreeMask, scoring: Scoring
) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp of each query's scores as [rows, queries, heads, 1]."""
    shape, query = query.shape, _cut(query, key)

    def attend(blocks: Blocks, results: Arrays) -> Arrays:
        q = blocks.read(query, key.shape[2])

        def add(chunk: Chunk, state: Arrays) -> Arrays:
            peak, total, out = state
            scores = scoring(_dot("rhid,rhjd->rhij", q, chunk.key))
            peak, total, weights, decay = softmax.extend(peak, total, scores, chunk.visible, -1)
            return peak, total, decay * out + _dot("rhij,rhjd->rhid", weights, chunk.value)

        zero = jnp.zeros((*q.shape[:-1], 1))
        state = (zero + MASKED, zero, jnp.zeros(q.shape))
        peak, total, out = _fold_chunks(add, state, blocks, key, value, mask, shape[2])
        return tuple(map(blocks.write, results, (out / total, peak + jnp.log(total))))

    results = (jnp.zeros_like(query), jnp.zeros((*query.shape[:-1], 1)))
    out, logsumexp = _fold_blocks(attend, results, query, rows=shape[0])
    return _join(out, shape), _join(logsumexp, shape)


@_map_sequentially
def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: TreeMask,
    d_out: jax.Array,
    logsumexp: jax.Array,
    delta: jax.Array,
    scoring: Scoring,
) -> Arrays:
    """The gradients of query, key and value."""
    shape = query.shape
    query, *others = (_cut(x, key) for x in (query, d_out, logsumexp, delta))

    def attend(blocks: Blocks, results: Arrays) -> Arrays:
        q, do, lse, dl = (blocks.read(x, key.shape[2]) for x in (query, *others))

        def add(chunk: Chunk, state: Arrays) -> Arrays:
            dq, dk, dv = state
            products = _dot("rhid,rhjd->rhij", q, chunk.key)
            dw = _dot("rhid,rhjd->rhij", do, chunk.value)
            weights, dp = softmax.differentiate(products, chunk.visible, dw, lse, dl, scoring)
            return (
                dq + _dot("rhij,rhjd->rhid", dp, chunk.key),
                _add_at(dk, chunk.slots, _dot("rhij,rhid->rhjd", dp, q)),
                _add_at(dv, chunk.slots, _dot("rhij,rhid->rhjd", weights, do)),
            )

        state = (jnp.zeros(q.shape), *results[1:])
        dq, dk, dv = _fold_chunks(add, state, blocks, key, value, mask, shape[2])
        return blocks.write(results[0], dq), dk, dv

    zero = jnp.zeros(key.shape).reshape(-1, key.shape[-1])
    dq, *flat = _fold_blocks(attend, (jnp.zeros_like(query), zero, zero), query, rows=shape[0])
    return _join(dq, shape), *(x.reshape(key.shape).astype(key.dtype) for x in flat)


def _block_size(keys: int) -> int:
    """Small blocks waste less at a tree's edges; large ones gather each key less often."""
    return 32 if keys <= 256 else 64 if keys < 2048 else 128 if keys < 4096 else 256


def _cut(array: jax.Array, key: jax.Array, mode: str = "constant") -> jax.Array:
    """[rows, queries, ...] as [blocks, size, ...]."""
    size = _block_size(key.shape[1])
    return pad_length(array, size, mode).reshape(-1, size, *array.shape[2:])


def _join(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The reverse of `_cut`, for queries of this shape."""
    return array.reshape(shape[0], -1, *array.shape[2:])[:, : shape[1]]


def _fold_blocks(
    attend: Callable[[Blocks, Arrays], Arrays], results: Arrays, query: jax.Array, rows: int
) -> Arrays:
    """Visit every block of queries, as many at a time as keep their scores in cache."""
    total, size, heads, _ = query.shape
    # A GPU waits for the host at each turn of a loop, so it gets every block at once.
    most = CACHED_SCORES // (heads * size * size) if jax.default_backend() == "cpu" else total
    count = max(count for count in range(1, max(most, 1) + 1) if total % count == 0)

    def step(index: jax.Array, results: Arrays) -> Arrays:
        return attend(Blocks(index * count, count, total // rows), results)

    return lax.fori_loop(0, total // count, step, results)


def _fold_chunks(
    add: Callable[[Chunk, Arrays], Arrays],
    state: Arrays,
    blocks: Blocks,
    key: jax.Array,
    value: jax.Array,
    mask: TreeMask,
    heads: int,
) -> Arrays:
    """Visit the keys that some blocks see. How many turns that takes depends on the trees."""
    _, keys, kv_heads, head_dim = key.shape
    positions = blocks.slice(_cut(mask.query_position, key, "edge"))
    size, group = positions.shape[1], heads // kv_heads
    rows, places = jnp.divmod(blocks.first + jnp.arange(blocks.number), blocks.in_row)
    starts = mask.offset + places * size

    def seen(row: jax.Array, start: jax.Array, positions: jax.Array) -> Arrays:
        own = TreeMask(
            mask.end[row, None], mask.position[row, None], positions[None], start, mask.window
        )
        return true_indices(pad_length(needed_blocks(own, size, 1)[0], size)[0])

    needed, counts = jax.vmap(seen)(rows, starts, positions)
    i = starts[:, None, None] + jnp.tile(jnp.arange(size), group)[:, None]
    query_position = jnp.tile(positions, (1, group))[:, :, None]

    def step(index: jax.Array, state: Arrays) -> Arrays:
        # Past the needed keys j exceeds every real query, so whatever is read there is masked.
        j = lax.dynamic_slice_in_dim(needed, index * size, size, 1, allow_negative_indices=False)
        tokens = rows[:, None] * keys + jnp.minimum(j, keys - 1)
        end, position = (_take(x.ravel(), tokens)[:, None] for x in (mask.end, mask.position))
        visible = attends(i, j[:, None], end, query_position - position, mask.window)
        slots = tokens[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
        k, v = (_take(x.reshape(-1, head_dim), slots) for x in (key, value))
        return add(Chunk(slots, k, v, visible[:, None]), state)

    return lax.fori_loop(0, lax.div(counts.max() + size - 1, size), step, state)


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_at(array: jax.Array, indices: jax.Array, part: jax.Array) -> jax.Array:
    return array.at[indices].add(part, mode="promise_in_bounds", wrap_negative_indices=False)


def _dot(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=jnp.float32)
