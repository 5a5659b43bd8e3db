"""The work list of paged attention: which queries read which pages.

Queries are divided into tiles of consecutive tokens. A read pairs one page with a range of one
tile's queries, so a page that several sequences share is loaded once for each tile, and the cost
follows the live tokens and not the pool's size or the longest sequence.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from reasonjax.kernels.attention.mask import true_indices

type Array = Any  # NumPy on the host, JAX once placed


class PageReads(struct.PyTreeNode):
    """Reads sorted by tile. Across a mesh, both arrays have a leading axis of replicas.

    `entries` is int32[5, capacity], whose rows are the fields of `ReadFields`. Entries from
    `count` on are zero, which is an empty query range.
    """

    tile_size: int = struct.field(pytree_node=False)
    count: Array
    entries: Array


class ReadFields(NamedTuple):
    """The rows of `PageReads.entries`."""

    tile: Array  # it covers the queries from `tile * tile_size`
    page: Array  # an index into the replica's pool
    key_position: Array  # the position in its sequence of the page's first key
    first_query: Array  # relative to the tile
    end_query: Array  # exclusive


class Segment(NamedTuple):
    """Consecutive queries of one sequence, and its pages through the last of those queries."""

    query_count: int
    pages: Sequence[int]


def get_visibility(
    fields: ReadFields, query_index: Array, query_position: Array, key_offset: Array, window: Array
) -> Array:
    """Return whether a query attends to a key of a read. All arguments broadcast together.

    `query_index` is relative to the tile and `key_offset` to the page. `window` may be None.
    """
    distance = query_position - fields.key_position - key_offset
    visible = (fields.first_query <= query_index) & (query_index < fields.end_query)
    visible &= distance >= 0
    return visible if window is None else visible & (distance < window)


def drop_invisible_reads(reads: PageReads, positions: jax.Array) -> PageReads:
    """Remove one replica's reads of pages that start after their query's position.

    A dispatch of several tokens lists pages that its first steps do not reach, and a finished
    sequence can be given a position of -1. Lists with tiles of several queries are left whole.
    """
    if reads.tile_size > 1:
        return reads
    fields = ReadFields(*reads.entries)
    indices, count = true_indices(
        (fields.end_query > 0) & (fields.key_position <= positions[fields.tile])
    )
    return reads.replace(
        count=count, entries=reads.entries.at[:, indices].get(mode="fill", fill_value=0)
    )


def build_page_reads(
    segments: Sequence[Segment],
    *,
    query_count: int,
    page_size: int,
    page_count: int,
    tile_size: int,
    separate_private: bool = False,
) -> tuple[PageReads, ...]:
    """Return one replica's reads. The segments' queries lie end to end from query 0.

    Segments must be sorted by `pages`, which makes the readers of each page adjacent. Shapes depend
    only on the keyword arguments. With `separate_private`, reads by a single query go to a second
    list with a tile size of 1, for devices on which a tile's masked queries cost time.
    """
    fields = _find_reads(segments, page_size, tile_size)
    shared_capacity = -(-query_count // tile_size) * page_count
    if not separate_private or tile_size == 1:
        return (_pad_reads(fields, tile_size, shared_capacity),)
    tile, page, key_position, first_query, end_query = fields
    is_private = end_query - first_query == 1
    zero = np.zeros_like(tile)
    private = np.stack([tile * tile_size + first_query, page, key_position, zero, zero + 1])
    private = private[:, is_private]
    private = private[:, np.argsort(private[0], kind="stable")]
    # The readers of a page can leave a single query in their first tile and in their last.
    return (
        _pad_reads(fields[:, ~is_private], tile_size, shared_capacity),
        _pad_reads(private, 1, 2 * page_count),
    )


def _find_reads(segments: Sequence[Segment], page_size: int, tile_size: int) -> np.ndarray:
    """Return int32[5, reads]: each run of equal pages down a column of the page table is a read."""
    if not segments:
        return np.zeros((len(ReadFields._fields), 0), np.int32)
    table = np.full((len(segments), max(len(segment.pages) for segment in segments)), -1, np.int32)
    for row, segment in zip(table, segments, strict=True):
        row[: len(segment.pages)] = segment.pages
    ends = np.cumsum([segment.query_count for segment in segments])
    # A span is the part of a segment that lies in one tile.
    bounds = np.union1d(ends, np.arange(0, ends[-1], tile_size))
    table = table[np.searchsorted(ends, bounds[:-1], side="right")]
    starts_run = np.ones((len(table) + 1, table.shape[1]), bool)
    starts_run[1:-1] = (table[1:] != table[:-1]) | (bounds[1:-1, None] % tile_size == 0)
    column, span = np.nonzero((starts_run[:-1] & (table >= 0)).T)
    _, last_span = np.nonzero((starts_run[1:] & (table >= 0)).T)
    tile, first_query = np.divmod(bounds[span], tile_size)
    end_query = bounds[last_span + 1] - tile * tile_size
    fields = np.stack([tile, table[span, column], column * page_size, first_query, end_query])
    return fields[:, np.argsort(tile, kind="stable")].astype(np.int32)


def _pad_reads(fields: np.ndarray, tile_size: int, capacity: int) -> PageReads:
    entries = np.zeros((len(fields), capacity), np.int32)
    entries[:, : fields.shape[1]] = fields
    return PageReads(tile_size, np.array(fields.shape[1], np.int32), entries)
