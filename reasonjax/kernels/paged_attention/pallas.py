"""Paged attention as a Pallas TPU kernel.

A grid step computes one tile of queries for a block of KV heads. The read list and the pool stay in
HBM. The kernel scans the list through a small SMEM buffer, groups the reads of a tile into blocks
of several pages, and copies each block into a slot of a ring buffer in VMEM. The scan runs a full
ring ahead of the matmuls, across tile boundaries too, so the DMA queue drains only at the end.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from reasonjax.kernels.attention import softmax
from reasonjax.kernels.attention.softmax import MASKED, Scoring
from reasonjax.kernels.paged_attention.reads import PageReads, ReadFields, get_visibility
from reasonjax.kernels.tpu_blocks import LANES, get_tpu_blocks, get_vmem_limit, round_up

type Ref = Any

_SCAN_SHAPE = (8, 1024)  # the part of the read list that is in SMEM, in whole memory tiles
_ALIGNMENT_BLOCK = 2**14  # reads that `_align_entries` copies in one iteration
_ROW_ALIGNMENT = 16  # rows in a bfloat16 register
_MAX_BLOCK_KEYS = 2048  # a tile's last block is computed in full even if it is nearly empty
_MAX_BLOCK_PAGES = 16
_MAX_BLOCK_HEADS = 8  # the loop over heads is unrolled
_MAX_SLOTS = 16


class Config(NamedTuple):
    """The static parameters of a kernel. A row is one query head of one query."""

    tile_size: int
    page_size: int
    block_heads: int
    block_rows: int
    block_pages: int
    slot_count: int
    tile_stride: int  # the number of cores, which take tiles in rotation


class WindowTables(NamedTuple):
    """What the scan needs to skip pages that are outside the sliding window."""

    size: Ref  # int32[1]
    positions: Ref  # int32[queries]
    next_lower: Ref  # int32[queries]: see `_find_next_lower`


class Inputs(NamedTuple):
    entries: Ref  # in HBM
    pages: Ref  # in HBM
    query: Ref  # [block_heads, block_rows, key lanes]
    row_info: Ref  # int32[block_rows, 2]: each row's query index in its tile, and its position


class Ring(NamedTuple):
    """The ring buffer and the scan that fills it. It persists across the tiles of a core."""

    pages: Ref  # [slots, block_heads, block_pages * page_size, 2 * head_dim]
    semaphores: Ref  # [slots]
    tiles: Ref  # int32[slots]: the tile of each slot's block, or -1 after the last read
    page_counts: Ref  # int32[slots]
    fields: Ref  # int32[3, slots * block_pages]: key_position, first_query and end_query
    oldest_slot: Ref  # int32[1]
    scan_index: Ref  # int32[1]: the next read to examine
    scan_entries: Ref  # the columns of the read list around `scan_index`


class RunningSoftmax(NamedTuple):
    """Float32 arrays of `[block_heads, block_rows, 1 or value lanes]`."""

    running_max: Ref
    running_sum: Ref
    output: Ref


def attend(
    query: jax.Array,
    pages: jax.Array,
    positions: jax.Array,
    reads: tuple[PageReads, ...],
    window: jax.Array | None,
    scoring: Scoring,
) -> jax.Array:
    """Return one replica's output. Arrays are those of `paged_attention` without that axis."""
    if len(reads) != 1:
        raise ValueError(
            f"The Pallas kernel takes 1 read list, got {len(reads)}: use separate_private=False."
        )
    (read_list,) = reads
    (query_count, heads, head_dim), kv_heads = query.shape, pages.shape[1]
    tile_size, group = read_list.tile_size, heads // kv_heads
    tile_count, row_count = query_count // tile_size, tile_size * group
    config = _select_config(pages, tile_count, tile_size, row_count)

    # Pages are sliced only at multiples of LANES. Where that includes a part of the value with the
    # key, the query is padded with zeros; the converse is removed from the output.
    key_lanes = min(round_up(head_dim, LANES), 2 * head_dim)
    value_lanes = head_dim + head_dim % LANES
    row_padding = (0, -row_count % config.block_rows)
    tiles = query.reshape(tile_count, tile_size, kv_heads, group, head_dim).swapaxes(1, 2)
    tiles = tiles.reshape(tile_count, kv_heads, row_count, head_dim)
    tiles = jnp.pad(tiles, ((0, 0), (0, 0), row_padding, (0, key_lanes - head_dim)))
    row_info = jnp.stack([jnp.arange(query_count) % tile_size, positions], axis=-1)
    row_info = jnp.repeat(row_info, group, axis=0).reshape(tile_count, row_count, 2)
    row_info = jnp.pad(row_info, ((0, 0), row_padding, (0, 0)))
    window_tables = None
    if window is not None:
        next_lower = _find_next_lower(positions, tile_size)
        window_tables = WindowTables(window.reshape(1), positions, next_lower)

    inputs = Inputs(_align_entries(read_list), pages, tiles, row_info)
    call = partial(_call_kernel, config, scoring, value_lanes)
    output = lax.platform_dependent(
        read_list.count.reshape(1),
        window_tables,
        inputs,
        tpu=partial(call, interpret=False),
        default=partial(call, interpret=True),
    )
    output = output[:, :, :row_count, -head_dim:]
    output = output.reshape(tile_count, kv_heads, tile_size, group, head_dim).swapaxes(1, 2)
    return output.reshape(query.shape)


def _select_config(pages: jax.Array, tile_count: int, tile_size: int, row_count: int) -> Config:
    """Prefill fills a block with query rows; decoding fills it with KV heads and then pages."""
    blocks = get_tpu_blocks()
    _, kv_heads, page_size, entry_size = pages.shape
    head_bytes = page_size * round_up(entry_size, LANES) * pages.dtype.itemsize
    max_block_bytes = blocks.prefetch_bytes // 2
    row_block_count = pl.cdiv(row_count, blocks.attention_rows)
    block_rows = round_up(pl.cdiv(row_count, row_block_count), _ROW_ALIGNMENT)
    max_heads = min(
        blocks.attention_rows // block_rows, max_block_bytes // head_bytes, _MAX_BLOCK_HEADS
    )
    block_heads = max((n for n in range(1, max_heads + 1) if kv_heads % n == 0), default=1)
    max_keys = min(blocks.attention_rows**2 // (block_heads * block_rows), _MAX_BLOCK_KEYS)
    page_bytes = block_heads * head_bytes
    block_pages = min(max_keys // page_size, max_block_bytes // page_bytes, _MAX_BLOCK_PAGES) or 1
    slot_count = min(1 + pl.cdiv(blocks.prefetch_bytes, block_pages * page_bytes), _MAX_SLOTS)
    tile_stride = blocks.core_count if tile_count % blocks.core_count == 0 else 1
    return Config(
        tile_size, page_size, block_heads, block_rows, block_pages, slot_count, tile_stride
    )


def _align_entries(reads: PageReads) -> jax.Array:
    """Copy the first `reads.count` entries to an array that `_SCAN_SHAPE` divides.

    A DMA moves whole memory tiles. `jnp.pad` would cost time in proportion to the capacity.
    """
    capacity = reads.entries.shape[1]
    block = min(capacity, _ALIGNMENT_BLOCK)

    def copy_block(index: jax.Array, aligned: jax.Array) -> jax.Array:
        start = jnp.minimum(index * block, capacity - block)
        entries = lax.dynamic_slice_in_dim(reads.entries, start, block, axis=1)
        return lax.dynamic_update_slice(aligned, entries, (0, start))

    aligned = lax.empty((_SCAN_SHAPE[0], round_up(capacity, _SCAN_SHAPE[1])), jnp.int32)
    return lax.fori_loop(0, pl.cdiv(reads.count, block), copy_block, aligned)


def _find_next_lower(positions: jax.Array, tile_size: int) -> jax.Array:
    """Return for each query the next index in its tile with a lower position, or `tile_size`.

    Following these links finds the minimum position of a range in at most one step per sequence.
    """
    tiles, index = positions.reshape(-1, tile_size), jnp.arange(tile_size)
    is_lower = (tiles[:, None, :] < tiles[:, :, None]) & (index > index[:, None])
    return jnp.where(is_lower, index, tile_size).min(axis=-1).ravel()


def _call_kernel(
    config: Config,
    scoring: Scoring,
    value_lanes: int,
    read_count: jax.Array,
    window: WindowTables | None,
    inputs: Inputs,
    *,
    interpret: bool,
) -> jax.Array:
    tile_count, kv_heads, row_count, key_lanes = inputs.query.shape
    heads, rows, slots = config.block_heads, config.block_rows, config.slot_count
    stride = config.tile_stride

    def build_tile_spec(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, rows, lanes),
            lambda core, head, row, step, *_: (step * stride + core, head, row, 0),
        )

    hbm_spec = pl.BlockSpec(memory_space=pl.ANY)
    row_info_spec = pl.BlockSpec(
        (None, rows, 2), lambda core, head, row, step, *_: (step * stride + core, row, 0)
    )
    block_keys = config.block_pages * config.page_size
    ring = Ring(
        pages=pltpu.VMEM((slots, heads, block_keys, inputs.pages.shape[-1]), inputs.pages.dtype),
        semaphores=pltpu.SemaphoreType.DMA((slots,)),
        tiles=pltpu.SMEM((slots,), jnp.int32),
        page_counts=pltpu.SMEM((slots,), jnp.int32),
        fields=pltpu.SMEM((3, slots * config.block_pages), jnp.int32),
        oldest_slot=pltpu.SMEM((1,), jnp.int32),
        scan_index=pltpu.SMEM((1,), jnp.int32),
        scan_entries=pltpu.SMEM(_SCAN_SHAPE, jnp.int32),
    )
    state = RunningSoftmax(
        *(pltpu.VMEM((heads, rows, lanes), jnp.float32) for lanes in (1, 1, value_lanes))
    )
    return pl.pallas_call(
        partial(_attend_tile, config, scoring),
        jax.ShapeDtypeStruct((tile_count, kv_heads, row_count, value_lanes), inputs.query.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(stride, kv_heads // heads, row_count // rows, tile_count // stride),
            in_specs=[Inputs(hbm_spec, hbm_spec, build_tile_spec(key_lanes), row_info_spec)],
            out_specs=build_tile_spec(value_lanes),
            scratch_shapes=[ring, state],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary"),
            vmem_limit_bytes=get_vmem_limit(get_tpu_blocks().attention_vmem_bytes),
        ),
        interpret=interpret,
        name="paged_attention",
    )(read_count, window, inputs)


def _attend_tile(
    config: Config,
    scoring: Scoring,
    read_count: Ref,
    window: WindowTables | None,
    inputs: Inputs,
    output: Ref,
    ring: Ring,
    state: RunningSoftmax,
) -> None:
    core, head_block, step = pl.program_id(0), pl.program_id(1), pl.program_id(3)
    heads = pl.ds(head_block * config.block_heads, config.block_heads)

    def describe_copy(page: Any, slot: jax.Array, index: jax.Array) -> Any:
        keys = pl.ds(pl.multiple_of(index * config.page_size, config.page_size), config.page_size)
        source, destination = inputs.pages.at[page, heads], ring.pages.at[slot, :, keys]
        return pltpu.make_async_copy(source, destination, ring.semaphores.at[slot])

    fill_slot = partial(
        _fill_slot, config, read_count[0], window, inputs.entries, ring, core, describe_copy
    )

    @pl.when(step == 0)
    def start_scan() -> None:
        ring.scan_index[0] = ring.oldest_slot[0] = 0

        @pl.loop(0, config.slot_count)
        def initialize_slot(slot: jax.Array) -> None:
            # The unused pages of a block get zero weights, which would not cancel a NaN.
            ring.pages[slot] = jnp.zeros(ring.pages.shape[1:], ring.pages.dtype)
            fill_slot(slot)

    def consume_slot(slot: jax.Array) -> jax.Array:
        pl.loop(0, ring.page_counts[slot])(lambda index: describe_copy(0, slot, index).wait())
        _add_block(config, scoring, window, inputs, ring, state, slot)
        fill_slot(slot)
        return jnp.where(slot + 1 == config.slot_count, 0, slot + 1)

    for ref, initial_value in zip(state, (MASKED, 0, 0), strict=True):
        ref[...] = jnp.full(ref.shape, initial_value, ref.dtype)
    tile = step * config.tile_stride + core
    ring.oldest_slot[0] = lax.while_loop(
        lambda slot: ring.tiles[slot] == tile, consume_slot, ring.oldest_slot[0]
    )
    has_keys = state.running_max[...] > MASKED
    normalizer = jnp.where(has_keys, 1 / state.running_sum[...], 0)
    output[...] = (state.output[...] * normalizer).astype(output.dtype)


def _fill_slot(
    config: Config,
    read_count: jax.Array,
    window: WindowTables | None,
    entries: Ref,
    ring: Ring,
    core: jax.Array,
    describe_copy: Any,
    slot: jax.Array,
) -> None:
    """Advance the scan by one block of reads of a single tile, and start copying their pages."""
    scan_size = _SCAN_SHAPE[1]

    def should_continue(carry: tuple) -> jax.Array:
        index, _, page_count, max_pages = carry
        return (index < read_count) & (page_count < max_pages)

    def examine_read(carry: tuple) -> tuple:
        index, tile, page_count, max_pages = carry
        column = lax.rem(index, scan_size)

        @pl.when(column == 0)
        def load_entries() -> None:
            columns = pl.ds(pl.multiple_of(index, scan_size), scan_size)
            pltpu.sync_copy(entries.at[:, columns], ring.scan_entries)

        read = ReadFields(*(ring.scan_entries[i, column] for i in range(len(ReadFields._fields))))
        is_needed = lax.rem(read.tile, config.tile_stride) == core
        if window is not None:
            is_needed &= _overlaps_window(config, window, read)
        ends_block = (page_count > 0) & (read.tile != tile)
        is_added = is_needed & ~ends_block

        @pl.when(is_added)
        def add_read() -> None:
            describe_copy(read.page, slot, page_count).start()
            for row, value in enumerate((read.key_position, read.first_query, read.end_query)):
                ring.fields[row, slot * config.block_pages + page_count] = value

        return (
            jnp.where(ends_block, index, index + 1),
            jnp.where(is_added, read.tile, tile),
            jnp.where(is_added, page_count + 1, page_count),
            jnp.where(ends_block, page_count, max_pages),
        )

    carry = ring.scan_index[0], jnp.int32(-1), jnp.int32(0), jnp.int32(config.block_pages)
    carry = lax.while_loop(should_continue, examine_read, carry)
    ring.scan_index[0], ring.tiles[slot], ring.page_counts[slot], _ = carry


def _overlaps_window(config: Config, window: WindowTables, read: ReadFields) -> jax.Array:
    """Return whether the page's last key is in the window of any query of `read`."""
    tile_start = read.tile * config.tile_size
    earliest_query = lax.while_loop(
        lambda query: window.next_lower[tile_start + query] < read.end_query,
        lambda query: window.next_lower[tile_start + query],
        read.first_query,
    )
    last_key = read.key_position + config.page_size - 1
    return window.positions[tile_start + earliest_query] - last_key < window.size[0]


def _add_block(
    config: Config,
    scoring: Scoring,
    window: WindowTables | None,
    inputs: Inputs,
    ring: Ring,
    state: RunningSoftmax,
    slot: jax.Array,
) -> None:
    """Add the pages in `slot` to the running softmax, with two matmuls for each KV head."""
    key_offsets = lax.broadcasted_iota(jnp.int32, (1, config.page_size), 1)

    def expand_fields(index: int) -> tuple[jax.Array, ...]:
        column = slot * config.block_pages + index
        key_position, first_query, end_query = (ring.fields[row, column] for row in range(3))
        end_query = jnp.where(index < ring.page_counts[slot], end_query, 0)
        query_range = (jnp.full_like(key_offsets, bound) for bound in (first_query, end_query))
        return key_position + key_offsets, *query_range

    page_fields = map(expand_fields, range(config.block_pages))
    key_fields = (jnp.concatenate(field, axis=1) for field in zip(*page_fields, strict=True))
    visible = get_visibility(
        ReadFields(None, None, *key_fields),
        query_index=inputs.row_info[:, :1],
        query_position=inputs.row_info[:, 1:],
        key_offset=0,
        window=None if window is None else window.size[0],
    )
    key_lanes, value_start = inputs.query.shape[-1], ring.pages.shape[-1] - state.output.shape[-1]
    multiply = partial(lax.dot_general, preferred_element_type=jnp.float32)
    for head in range(config.block_heads):
        keys = ring.pages[slot, head, :, :key_lanes]
        values = ring.pages[slot, head, :, value_start:]
        scores = scoring(multiply(inputs.query[head], keys, (((1,), (1,)), ((), ()))))
        state.running_max[head], state.running_sum[head], weights, decay = softmax.extend(
            state.running_max[head], state.running_sum[head], scores, visible, 1
        )
        output = multiply(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
        state.output[head] = decay * state.output[head] + output
