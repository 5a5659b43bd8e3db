import itertools
from collections import Counter
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu

from reasonjax.kernels import tpu_blocks
from reasonjax.kernels.paged_attention import (
    PageReads,
    Segment,
    build_page_reads,
    paged_attention,
    pallas,
    write_pages,
)
from reasonjax.sharding.layout import parse_layout
from tests.kernels.tpu_lowering import (
    STRICT_INTERPRETER,
    TPU_INFO,
    assert_kernel_fits,
    build_tpu_mesh,
    find_equations,
)

SCALE = 0.3
PAGE_SIZE, PAGE_COUNT, QUERY_COUNT, TILE_SIZE = 4, 64, 32, 8
slow = partial(pytest.param, marks=pytest.mark.slow)

# Each sequence is (length, query count, leading pages shared with the previous sequence).
WORKLOADS = {
    "decode": [(1, 1, 0), (4, 1, 0), (5, 1, 0), (90, 1, 0), *[(7, 1, 0)] * 7],
    "prefill": [(13, 13, 0), (75, 17, 0), (2, 2, 0)],
    "shared": [(3, 1, 0), (30, 1, 0), *[(13 + i % 3 * 5, 1, 3) for i in range(9)], (27, 9, 2)],
    "empty": [],
}


class Batch(NamedTuple):
    """One replica's inputs, and each sequence's `(query slice, keys, values)`."""

    query: np.ndarray
    pages: np.ndarray
    positions: np.ndarray
    reads: tuple
    sequences: list


def build_batch(workload, heads=(6, 3, 16), dtype="float32", separate_private=False, seed=0):
    """Return a batch with `heads = (query heads, KV heads, head_dim)` in a shuffled pool."""
    query_heads, kv_heads, head_dim = heads
    rng = np.random.default_rng(seed)
    query = rng.normal(size=(QUERY_COUNT, query_heads, head_dim)).astype(dtype)
    pool = rng.normal(size=(PAGE_COUNT, kv_heads, PAGE_SIZE, 2 * head_dim)).astype(dtype)
    free_pages = iter(rng.permutation(PAGE_COUNT).tolist())
    specifications, pages = [], []
    for length, query_count, shared_count in workload:
        private_count = -(-length // PAGE_SIZE) - shared_count
        pages = [*pages[:shared_count], *itertools.islice(free_pages, private_count)]
        specifications.append((pages, length, query_count))
    positions, segments, sequences, start = np.zeros(QUERY_COUNT, np.int32), [], [], 0
    for pages, length, query_count in sorted(specifications):
        queries = slice(start, start := start + query_count)
        positions[queries] = np.arange(length - query_count, length)
        segments.append(Segment(query_count, pages))
        entries = np.concatenate(pool[pages], axis=1)[:, :length].astype(np.float64)
        sequences.append((queries, *np.split(entries, 2, axis=-1)))
    reads = build_page_reads(
        segments,
        query_count=QUERY_COUNT,
        page_size=PAGE_SIZE,
        page_count=PAGE_COUNT,
        tile_size=TILE_SIZE,
        separate_private=separate_private,
    )
    return Batch(query, pool, positions, reads, sequences)


def attend_in_float64(batch, window=None, cap=None):
    """Return causal attention computed one sequence and one head at a time, with no read list."""
    output = np.zeros(batch.query.shape)
    for (queries, keys, values), head in itertools.product(batch.sequences, range(output.shape[1])):
        kv_head = head * len(keys) // output.shape[1]
        scores = SCALE * batch.query[queries, head].astype(np.float64) @ keys[kv_head].T
        scores = cap * np.tanh(scores / cap) if cap else scores
        distance = batch.positions[queries, None] - np.arange(keys.shape[1])
        scores[(distance < 0) | (distance >= (window or np.inf))] = -np.inf
        weights = np.exp(scores - scores.max(1, keepdims=True))
        output[queries, head] = weights / weights.sum(1, keepdims=True) @ values[kv_head]
    return output


def assert_matches_float64(batches, implementation, tolerance=1e-5, **options):
    arguments = jax.tree.map(lambda *arrays: np.stack(arrays), *(batch[:4] for batch in batches))
    output = paged_attention(*arguments, scale=SCALE, implementation=implementation, **options)
    expected = np.stack([attend_in_float64(batch, **options) for batch in batches])
    assert output.dtype == batches[0].query.dtype
    np.testing.assert_allclose(np.asarray(output, np.float64), expected, rtol=0, atol=tolerance)
    assert not np.asarray(output)[expected == 0].any()  # queries without reads


@pytest.fixture
def small_blocks(monkeypatch):
    """Make tiny inputs span two cores, several row blocks, ring cycles and parts of the list."""
    blocks = tpu_blocks.TpuBlocks(attention_rows=16, prefetch_bytes=2**13, core_count=2)
    monkeypatch.setattr(pallas, "get_tpu_blocks", lambda: blocks)
    monkeypatch.setattr(pallas, "_SCAN_SHAPE", (8, 8))
    monkeypatch.setattr(pallas, "_ALIGNMENT_BLOCK", 24)
    paged_attention.clear_cache()
    yield
    paged_attention.clear_cache()


@pytest.mark.parametrize(
    ("implementation", "separate_private"),
    [("pallas", False), *itertools.product(["xla", "reference"], [False, True])],
)
@pytest.mark.parametrize("options", [{}, {"window": 6, "cap": 2.0}])
def test_every_workload_matches_float64(implementation, separate_private, options):
    for workload in WORKLOADS.values():
        batch = build_batch(workload, separate_private=separate_private)
        assert_matches_float64([batch], implementation, **options)


@pytest.mark.parametrize("implementation", ["pallas", "xla", slow("reference")])
def test_bfloat16_matches_float64_within_rounding(implementation):
    batch = build_batch(WORKLOADS["shared"], (2, 1, 64), jnp.bfloat16)
    assert_matches_float64([batch], implementation, tolerance=3e-2)


@pytest.mark.parametrize(
    "heads", [(2, 2, 96), slow((7, 1, 128)), slow((11, 11, 192)), slow((72, 1, 256))]
)
def test_kernel_handles_head_sizes_and_counts(heads):
    assert_matches_float64([build_batch(WORKLOADS["shared"], heads)], "pallas", tolerance=5e-5)


@pytest.mark.parametrize("implementation", ["pallas", "xla"])
def test_large_scores_do_not_overflow(implementation):
    batch = build_batch(WORKLOADS["prefill"])
    assert_matches_float64([batch._replace(query=100 * batch.query)], implementation, 5e-4)


def test_kernel_handles_every_block_boundary(small_blocks):
    for workload, window in itertools.product(WORKLOADS.values(), [1, 4, 5, 14, 2**31 - 1]):
        assert_matches_float64([build_batch(workload, (6, 2, 16))], "pallas", window=window)


@pytest.mark.parametrize("workload", ["decode", "prefill", "shared"])
def test_kernel_skips_pages_outside_the_window(workload):
    """A page of NaN would reach the output if it were loaded, even with zero weights."""
    window, batch = 6, build_batch(WORKLOADS[workload])
    (reads,) = batch.reads
    is_needed = np.zeros(PAGE_COUNT, bool)
    for tile, page, key_position, first, end in reads.entries.T[: reads.count]:
        distance = batch.positions[tile * TILE_SIZE :][first:end, None] - key_position
        is_needed[page] |= (distance - np.arange(PAGE_SIZE) < window).any()
    assert not is_needed[reads.entries[1, : reads.count]].all()
    batch.pages[~is_needed] = np.nan
    assert_matches_float64([batch], "pallas", window=window, cap=2.0)


def test_kernel_ignores_entries_beyond_the_count():
    batch = build_batch(WORKLOADS["decode"])
    (reads,) = batch.reads
    reads.entries[:, reads.count :] = np.array([[3, 0, 0, 0, TILE_SIZE]]).T
    assert_matches_float64([batch], "pallas")


def test_kernel_rejects_two_read_lists():
    with pytest.raises(ValueError, match="separate_private=False"):
        assert_matches_float64([build_batch(WORKLOADS["decode"], separate_private=True)], "pallas")


@pytest.mark.parametrize(
    ("workload", "heads", "options"),
    [
        ([(13, 9, 0), (18, 1, 2), (5, 1, 0)], (1, 1, 16), {"window": 9}),
        slow(WORKLOADS["shared"], (6, 2, 16), {"cap": 2.0}),
    ],
)
def test_kernel_passes_the_strict_interpreter(workload, heads, options, small_blocks, capfd):
    with pltpu.force_tpu_interpret_mode(STRICT_INTERPRETER):
        assert_matches_float64([build_batch(workload, heads)], "pallas", **options)
    output = capfd.readouterr().out
    assert "RACE DETECTED" not in output
    assert "non-zero count" not in output  # a DMA that was started and never awaited


@pytest.mark.parametrize("implementation", ["xla", "pallas", slow("reference")])
def test_sharded_replicas_match_float64(implementation):
    batches = [
        build_batch(workload, (4, 2, 16), seed=seed)
        for seed, workload in enumerate(WORKLOADS.values())
    ]
    with jax.set_mesh(parse_layout("data=2,fsdp=2,tensor=2", 8).mesh()):
        assert_matches_float64(batches, implementation, window=11)


@pytest.mark.parametrize(("layout", "device_count"), [("data=1", 1), ("fsdp=4,tensor=2", 8)])
def test_write_pages_changes_only_the_given_slots(layout, device_count):
    rng, replicas = np.random.default_rng(0), max(device_count // 2, 1)
    pages = rng.normal(size=(replicas, 5, 2, PAGE_SIZE, 6)).astype(np.float32)
    key, value = rng.normal(size=(2, replicas, 6, 2, 3)).astype(np.float32)
    slots = np.stack([rng.permutation([0, 6, 7, 18 - i, -1, -9]) for i in range(replicas)])
    expected = pages.copy()
    for replica, token in np.argwhere(slots >= 0):
        page, offset = divmod(slots[replica, token], PAGE_SIZE)
        expected[replica, page, :, offset, :3] = key[replica, token]
        expected[replica, page, :, offset, 3:] = value[replica, token]
    with jax.set_mesh(parse_layout(layout, device_count).mesh()):
        np.testing.assert_array_equal(jax.jit(write_pages)(pages, key, value, slots), expected)


def trace_kernel(queries, tile_size, page_size, heads, dtype, replicas=1):
    """Trace with a window, a cap and a read list of 500,000 entries."""
    query_heads, kv_heads, head_dim = heads

    def describe_array(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct((replicas, *shape), dtype)

    return paged_attention.trace(
        describe_array(queries, query_heads, head_dim, dtype=dtype),
        describe_array(2000, kv_heads, page_size, 2 * head_dim, dtype=dtype),
        describe_array(queries),
        (PageReads(tile_size, describe_array(), describe_array(5, 500_000)),),
        scale=SCALE,
        window=4096,
        cap=50.0,
        implementation="pallas",
    )


def count_tpu_kernels(traced):
    return traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")


DECODE, PREFILL = (256, 8), (4096, 128)  # queries and tile size


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("TPU v4", (*PREFILL, 256, (16, 1, 256), "float32")),
        ("TPU v5 lite", (*DECODE, 128, (9, 3, 64), "bfloat16")),
        ("TPU v5p", (*DECODE, 256, (2, 2, 96), "bfloat16")),
        ("TPU v6 lite", (*PREFILL, 128, (28, 4, 128), "bfloat16")),
        ("TPU7x", (*DECODE, 256, (8, 1, 128), "bfloat16")),
        *(
            slow(kind, (*phase, page_size, heads, dtype))
            for kind in TPU_INFO
            for phase, page_size, heads, dtype in [
                (DECODE, 128, (32, 8, 64), "bfloat16"),
                (PREFILL, 256, (71, 1, 64), "float32"),
                (PREFILL, 128, (32, 32, 96), "bfloat16"),
                (DECODE, 256, (40, 5, 128), "float32"),
                (DECODE, 256, (16, 8, 256), "float32"),
                (PREFILL, 256, (16, 1, 256), "float32"),
            ]
        ),
    ],
)
def test_kernel_lowers_and_fits_each_tpu_generation(kind, shape):
    with jax.sharding.use_abstract_mesh(build_tpu_mesh(kind)):
        traced = trace_kernel(*shape)
        assert count_tpu_kernels(traced) == 1
    assert_kernel_fits(next(find_equations(traced.jaxpr, "pallas_call")), kind)


@pytest.mark.parametrize("kind", TPU_INFO)
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(1, 64), (1, 128), (2, 128), (8, 256)])
def test_decoding_prefetches_a_microsecond_of_bandwidth(kind, kv_heads, head_dim):
    pages = jax.ShapeDtypeStruct((2000, kv_heads, 128, 2 * head_dim), jnp.bfloat16)
    with jax.sharding.use_abstract_mesh(build_tpu_mesh(kind)):
        config = pallas._select_config(pages, tile_count=32, tile_size=8, row_count=32)
    block_bytes = config.block_pages * config.block_heads * 128 * 2 * head_dim * 2
    assert (config.slot_count - 1) * block_bytes >= 1e-6 * TPU_INFO[kind].mem_bw_bytes_per_second


def test_kernel_lowers_for_a_pod():
    with jax.sharding.use_abstract_mesh(build_tpu_mesh("TPU v6 lite", (2, 16, 1, 8))):
        traced = trace_kernel(*DECODE, 256, (64, 8, 128), "bfloat16", replicas=32)
        assert count_tpu_kernels(traced) == 1


@st.composite
def generate_segments(draw):
    """Return sorted segments whose page lists form a forest of prefixes, and the page count."""
    segments, page_count = [Segment(0, [])], 0
    for _ in range(draw(st.integers(0, 12))):
        parent = draw(st.sampled_from(segments)).pages
        prefix = parent[: draw(st.integers(0, len(parent)))]
        new_count = draw(st.integers(0 if prefix else 1, 3))
        pages = [*prefix, *range(page_count, page_count := page_count + new_count)]
        segments.append(Segment(draw(st.just(1) | st.integers(1, 11)), pages))
    page_ids = draw(st.permutations(range(page_count)))
    segments = [Segment(count, [page_ids[i] for i in pages]) for count, pages in segments[1:]]
    return sorted(segments, key=lambda segment: segment.pages), max(page_count, 1)


@pytest.mark.parametrize(
    ("tile_size", "separate_private"), [(1, False), (3, False), (8, False), (2, True), (8, True)]
)
@given(generated=generate_segments())
def test_reads_cover_each_query_and_page_once(tile_size, separate_private, generated):
    segments, page_count = generated
    query_pages = [segment.pages for segment in segments for _ in range(segment.query_count)]
    build_reads = partial(
        build_page_reads,
        query_count=max(-(-len(query_pages) // tile_size), 1) * tile_size,
        page_size=PAGE_SIZE,
        page_count=page_count,
        tile_size=tile_size,
        separate_private=separate_private,
    )
    covered = Counter()
    for reads, empty_reads in zip(build_reads(segments), build_reads([]), strict=True):
        assert reads.count <= reads.entries.shape[1] == empty_reads.entries.shape[1]
        assert not reads.entries[:, reads.count :].any()
        assert (np.diff(reads.entries[0, : reads.count]) >= 0).all()
        entries = reads.entries.T[: reads.count].tolist()
        assert len({(tile, page) for tile, page, *_ in entries}) == len(entries)
        for tile, page, key_position, first, end in entries:
            assert 0 <= first < end <= reads.tile_size
            start = tile * reads.tile_size
            covered.update((start + query, page, key_position) for query in range(first, end))
    assert covered == Counter(
        (query, page, index * PAGE_SIZE)
        for query, pages in enumerate(query_pages)
        for index, page in enumerate(pages)
    )
