"""The engine's programs take fixed-shape arrays. This builds them from one replica's sequences."""

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from reasonjax.batch import Array
from reasonjax.kernels.paged_attention import PageReads, Segment, build_page_reads
from reasonjax.sampler.config import EngineConfig
from reasonjax.sampler.sequence import PageCopy, PrefillSpan, SequenceState


class PrefillBatch(NamedTuple):
    """Arrays are `[tokens]`, after the axis of replicas."""

    tokens: Array
    positions: Array
    slots: Array  # where each token's key and value go; -1 for padding
    reads: tuple[PageReads, ...]


class SamplingMetadata(NamedTuple):
    """Each sequence's `Sampling`."""

    temperature: Array
    top_k: Array
    top_p: Array


class DecodeBatch(NamedTuple):
    """Arrays start with `[sequences]`, after the axis of replicas."""

    tokens: Array  # the last of each sequence, which has no key and value yet
    positions: Array  # of those tokens
    generated_counts: Array
    remaining_tokens: Array  # 0 for padding
    stop_offsets: Array
    stop_states: Array
    streams: Array
    key_data: Array
    write_pages: Array  # [sequences, pages], from the page that holds `positions`
    sampling: SamplingMetadata
    reads: tuple[PageReads, ...]


def take_chunk(queue: deque[PrefillSpan], token_count: int) -> list[PrefillSpan]:
    """Remove up to `token_count` tokens from the front of `queue`. Sort them by their pages."""
    spans = []
    while queue and token_count:
        span = queue.popleft()
        if span.end - span.start > token_count:
            queue.appendleft(span._replace(start=span.start + token_count))
            span = span._replace(end=span.start + token_count)
        spans.append(span)
        token_count -= span.end - span.start
    return sorted(spans, key=lambda span: span.sequence.pages)


def build_prefill_batch(
    spans: Sequence[PrefillSpan], chunk_size: int, page_count: int, config: EngineConfig
) -> PrefillBatch:
    """Lay `spans`, which are sorted by their pages, end to end in a chunk."""
    tokens, positions, slots = np.zeros((3, chunk_size), np.int32)
    slots[:], offset, segments = -1, 0, []
    for sequence, start, end in spans:
        pages, chunk = (
            sequence.pages[: config.count_pages(end)],
            slice(offset, offset + end - start),
        )
        tokens[chunk], positions[chunk] = sequence.tokens[start:end], np.arange(start, end)
        page_indices, page_offsets = np.divmod(positions[chunk], config.page_size)
        slots[chunk] = np.take(pages, page_indices) * config.page_size + page_offsets
        segments.append(Segment(end - start, pages))
        offset = chunk.stop
    reads = build_page_reads(
        segments,
        query_count=chunk_size,
        page_size=config.page_size,
        page_count=page_count,
        tile_size=math.gcd(chunk_size, config.prefill_tile_size),
    )
    return PrefillBatch(tokens, positions, slots, reads)


def build_decode_batch(
    sequences: Sequence[SequenceState], batch_size: int, page_count: int, config: EngineConfig
) -> DecodeBatch:
    """Give each of `sequences`, which are sorted by their pages, a row."""
    integers = np.zeros((8, batch_size), np.int32)
    floats = np.ones((2, batch_size), np.float32)
    key_data = np.zeros((batch_size, _get_key_size()), np.uint32)
    write_count = config.count_pages(config.steps_per_dispatch - 1) + 1
    write_pages = np.zeros((batch_size, write_count), np.int32)
    for row, sequence in enumerate(sequences):
        position, sampling = sequence.prefill_length, sequence.sampling
        integers[:, row] = (
            *(sequence.tokens[-1], position, len(sequence.logprobs), sequence.remaining_tokens),
            *(sequence.stop_offset, sequence.stop_state, sequence.seed.stream),
            min(sampling.top_k, np.iinfo(np.int32).max) if sampling.top_k else 0,
        )
        floats[:, row], key_data[row] = (
            (sampling.temperature, sampling.top_p),
            sequence.seed.key_data,
        )
        pages = sequence.pages[position // config.page_size :][:write_count]
        write_pages[row, : len(pages)] = pages
    tile_size = math.gcd(batch_size, config.decode_tile_size)
    reads = build_page_reads(
        [Segment(1, sequence.pages) for sequence in sequences],
        query_count=batch_size,
        page_size=config.page_size,
        page_count=page_count,
        tile_size=tile_size,
        separate_private=config.separate_private_reads,
    )
    metadata = SamplingMetadata(floats[0], integers[7], floats[1])
    return DecodeBatch._make([*integers[:7], key_data, write_pages, metadata, reads])


def build_copy_batch(copies: Sequence[PageCopy], copy_count: int) -> np.ndarray:
    """Return int32`[copy_count, 2]`: sources and destinations, padded with -1."""
    return np.array([*copies, *[(-1, -1)] * (copy_count - len(copies))], np.int32)


@functools.cache
def _get_key_size() -> int:
    return jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).size
