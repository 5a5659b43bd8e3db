"""The engine's device programs: chunked prefill, decoding and page copies.

Arrays start with an axis of replicas. Layers are unrolled, so that each updates its own pages in
place. `prefill` and `decode` are built from jitted parts: under `jax.jit` each is one program, and
called directly they dispatch one compiled layer after another.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reasonjax.batch import Array
from reasonjax.kernels.paged_attention import (
    PageReads,
    copy_pages,
    drop_invisible_reads,
    paged_attention,
    write_pages,
)
from reasonjax.nn.layer import Layer, apply_layer, get_unstacked_layers, norm, rotations
from reasonjax.nn.params import Params
from reasonjax.nn.rotary import Rotation
from reasonjax.nn.transformer import embed, output_logits
from reasonjax.sampler.inputs import DecodeBatch, PrefillBatch
from reasonjax.sampler.stops import STOPPED
from reasonjax.sampler.token_sampling import sample_tokens
from reasonjax.sharding.axes import constrain, shards

# For each layer, `[replicas, pages, kv_heads, page_size, 2 * head_dim]`.
type KVCachePool = list[jax.Array]


class DecodeLimits(NamedTuple):
    """A dispatch ends after `max_steps`, or once fewer than `min_live_count` rows are live."""

    max_steps: Array
    min_live_count: Array


class DecodeState(NamedTuple):
    """The progress of one dispatch. Arrays start with `[replicas, sequences]`, or are scalars."""

    step: jax.Array
    should_continue: jax.Array
    keys: jax.Array  # each sequence's random key, as raw data
    last_tokens: jax.Array
    stop_states: jax.Array
    lengths: jax.Array  # tokens generated in this dispatch
    tokens: jax.Array  # [..., steps]
    logprobs: jax.Array  # [..., steps]


class _TokenContext(NamedTuple):
    """What every layer needs to know of the tokens."""

    rotary_embeddings: list[Rotation]
    positions: jax.Array
    slots: jax.Array
    reads: tuple[PageReads, ...]


@partial(jax.jit, static_argnames=("page_count", "page_size"))
def resize_layer_pages(
    params: Params, pages: jax.Array | None, *, page_count: int, page_size: int
) -> jax.Array:
    """Return one layer's part of a pool of `page_count` pages, which starts with `pages`."""
    shape = shards("rows"), page_count, params.spec.kv_heads, page_size, 2 * params.spec.head_dim
    resized = jnp.zeros(shape, params.compute.dtype)
    return _constrain_pages(
        resized if pages is None else resized.at[:, : pages.shape[1]].set(pages)
    )


@partial(jax.jit, donate_argnames="pool")
def copy_pool_pages(pool: KVCachePool, copies: Array) -> KVCachePool:
    return [_constrain_pages(copy_pages(pages, copies)) for pages in pool]


@jax.jit
def take_rows(hidden: jax.Array, indices: Array) -> jax.Array:
    return _constrain_rows(jax.vmap(lambda states, rows: states[rows])(hidden, indices))


def prefill(
    params: Params, pool: KVCachePool, batch: PrefillBatch
) -> tuple[KVCachePool, jax.Array]:
    """Store a chunk's keys and values. Return the pool and the chunk's final hidden states."""
    outer = _drop_layers(params)
    hidden, context = _embed_tokens(outer, *batch)
    pool, hidden = _apply_layers(params, pool, hidden, context)
    return pool, _apply_final_norm(outer, hidden)


def decode(
    params: Params,
    pool: KVCachePool,
    batch: DecodeBatch,
    stop_table: jax.Array,
    limits: DecodeLimits,
    *,
    step_capacity: int,
    while_loop: Callable[..., Any] = jax.lax.while_loop,
) -> tuple[KVCachePool, DecodeState]:
    """Generate up to `step_capacity` tokens for each sequence of `batch`."""
    outer, page_size = _drop_layers(params), pool[0].shape[3]

    def run_step(carry: tuple[KVCachePool, DecodeState]) -> tuple[KVCachePool, DecodeState]:
        pool, state = carry
        hidden, context = _embed_last_tokens(outer, batch, state, page_size=page_size)
        pool, hidden = _apply_layers(params, pool, hidden, context)
        return pool, _append_tokens(outer, hidden, batch, state, stop_table, limits)

    state = _start_decoding(batch, step_capacity=step_capacity)
    return while_loop(lambda carry: carry[1].should_continue, run_step, (pool, state))


fused_prefill = jax.jit(prefill, donate_argnames="pool")
fused_decode = jax.jit(decode, static_argnames="step_capacity", donate_argnames="pool")


def run_host_loop[T](condition: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """`lax.while_loop`, with the host in control."""
    while condition(carry):
        carry = body(carry)
    return carry


def _drop_layers(params: Params) -> Params:
    return params.replace(weights=params.weights | {"layers": None})


def _constrain_pages(pages: jax.Array) -> jax.Array:
    return constrain(pages, "rows", None, "heads")


def _constrain_rows[T](tree: T) -> T:
    return jax.tree.map(lambda array: constrain(array, *["rows"] * bool(array.ndim)), tree)


@jax.jit
def _embed_tokens(
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    slots: jax.Array,
    reads: tuple[PageReads, ...],
) -> tuple[jax.Array, _TokenContext]:
    context = _TokenContext(rotations(params.spec, positions), positions, slots, reads)
    return _constrain_rows((embed(params, tokens, None), context))


def _apply_layers(
    params: Params, pool: KVCachePool, hidden: jax.Array, context: _TokenContext
) -> tuple[KVCachePool, jax.Array]:
    architecture, updated = params.replace(weights=None), []
    for layer, pages in zip(get_unstacked_layers(params), pool, strict=False):
        hidden, pages = _apply_layer(architecture, layer, hidden, pages, context)
        updated.append(pages)
    return updated, hidden


@partial(jax.jit, donate_argnames="pages")
def _apply_layer(
    params: Params, layer: Layer, hidden: jax.Array, pages: jax.Array, context: _TokenContext
) -> tuple[jax.Array, jax.Array]:
    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, window: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        written = write_pages(pages, key, value, context.slots)
        output = paged_attention(
            query,
            written,
            context.positions,
            context.reads,
            scale=params.spec.score_scale,
            window=window,
            cap=params.spec.attention_cap,
            implementation=params.compute.kernels,
        )
        return output, _constrain_pages(written)

    hidden, pages = apply_layer(params, layer, hidden, context.rotary_embeddings, attend, None)
    return _constrain_rows(hidden), pages


@jax.jit
def _apply_final_norm(params: Params, hidden: jax.Array) -> jax.Array:
    return norm(params.spec, hidden, params.weights["final_norm"])


def _get_live_rows(batch: DecodeBatch, state: DecodeState) -> jax.Array:
    return (state.stop_states < STOPPED) & (state.lengths < batch.remaining_tokens)


def _fold_in(key_data: jax.Array, indices: jax.Array) -> jax.Array:
    return jax.vmap(jax.vmap(jax.random.fold_in))(jax.random.wrap_key_data(key_data), indices)


@partial(jax.jit, static_argnames="step_capacity")
def _start_decoding(batch: DecodeBatch, *, step_capacity: int) -> DecodeState:
    tokens = jnp.zeros((*batch.tokens.shape, step_capacity), jnp.int32)
    state = DecodeState(
        step=jnp.int32(0),
        should_continue=jnp.array(True),
        keys=jax.random.key_data(_fold_in(batch.key_data, batch.streams)),
        last_tokens=batch.tokens,
        stop_states=batch.stop_states,
        lengths=jnp.zeros_like(batch.tokens),
        tokens=tokens,
        logprobs=tokens.astype(jnp.float32),
    )
    return _constrain_rows(state)


@partial(jax.jit, static_argnames="page_size")
def _embed_last_tokens(
    params: Params, batch: DecodeBatch, state: DecodeState, *, page_size: int
) -> tuple[jax.Array, _TokenContext]:
    positions = batch.positions + state.lengths
    page_index = positions // page_size - batch.positions // page_size
    page = jnp.take_along_axis(batch.write_pages, page_index[..., None], axis=-1)[..., 0]
    is_live = _get_live_rows(batch, state)
    slots = jnp.where(is_live, page * page_size + positions % page_size, -1)
    live_positions = jnp.where(is_live, positions, -1)
    reads = tuple(
        jax.vmap(drop_invisible_reads)(read_list, live_positions) for read_list in batch.reads
    )
    return _embed_tokens(params, state.last_tokens, positions, slots, reads)


@jax.jit
def _append_tokens(
    params: Params,
    hidden: jax.Array,
    batch: DecodeBatch,
    state: DecodeState,
    stop_table: jax.Array,
    limits: DecodeLimits,
) -> DecodeState:
    logits = constrain(output_logits(params, _apply_final_norm(params, hidden)), "rows")
    keys = _fold_in(state.keys, batch.generated_counts + state.step)
    tokens, logprobs = sample_tokens(logits, keys, batch.sampling)
    is_live = _get_live_rows(batch, state)
    stop_states = stop_table[batch.stop_offsets + state.stop_states, tokens]
    state = state._replace(
        step=state.step + 1,
        last_tokens=tokens,
        stop_states=jnp.where(is_live, stop_states, state.stop_states),
        lengths=state.lengths + is_live,
        tokens=jax.lax.dynamic_update_index_in_dim(state.tokens, tokens, state.step, axis=2),
        logprobs=jax.lax.dynamic_update_index_in_dim(state.logprobs, logprobs, state.step, axis=2),
    )
    is_full_enough = _get_live_rows(batch, state).sum() >= limits.min_live_count
    should_continue = is_full_enough & (state.step < limits.max_steps)
    return _constrain_rows(state._replace(should_continue=should_continue))
