"""The public functions: they divide their arguments over the mesh and select an implementation."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from reasonjax.kernels.attention.softmax import Scoring
from reasonjax.kernels.implementations import require_known
from reasonjax.kernels.paged_attention.reads import PageReads
from reasonjax.sharding.axes import partition

_TOKEN_AXES = partition("rows", None, "heads")  # of queries, keys and values
_PAGE_AXES = partition("rows", None, "heads")
_REPLICA_AXES = partition("rows")


def select_implementation(implementation: str) -> str:
    """Return the module of this package that `implementation` selects on the default backend."""
    require_known(implementation)
    if implementation == "auto":
        return "pallas" if jax.default_backend() == "tpu" else "xla"
    return implementation


@partial(jax.jit, static_argnames=("scale", "cap", "implementation"))
def paged_attention(
    query: jax.Array,
    pages: jax.Array,
    positions: jax.Array,
    reads: tuple[PageReads, ...],
    *,
    scale: float,
    window: jax.Array | int | None = None,
    cap: float | None = None,
    implementation: str = "auto",
) -> jax.Array:
    """Attend from each query to the keys of its pages, up to its own position.

    Args:
        query: `[replicas, queries, heads, head_dim]`. Each tile size must divide `queries`.
        pages: `[replicas, pages, kv_heads, page_size, 2 * head_dim]`, each key before its value.
            Head h uses KV head `h // (heads // kv_heads)`.
        positions: int32`[replicas, queries]`, each query's position in its sequence.
        reads: The result of `build_page_reads`, stacked by replica.
        scale: Scores are `scale * q.k`.
        window: A query sees only keys fewer than this many positions before it.
        cap: Scores become `cap * tanh(score / cap)`.
        implementation: `auto`, `pallas`, `xla` or `reference`.

    Returns:
        An array like `query`. It is zero for a query that has no reads.
    """
    module = importlib.import_module(f"{__package__}.{select_implementation(implementation)}")
    attend = partial(module.attend, scoring=Scoring(scale, cap))
    windows = None if window is None else jnp.full(len(query), window, jnp.int32)
    in_specs = _TOKEN_AXES, _PAGE_AXES, _REPLICA_AXES, _REPLICA_AXES, _REPLICA_AXES
    return _map_replicas(attend, in_specs, _TOKEN_AXES, query, pages, positions, reads, windows)


def write_pages(pages: jax.Array, key: jax.Array, value: jax.Array, slots: jax.Array) -> jax.Array:
    """Store keys and values `[replicas, tokens, kv_heads, head_dim]` in `pages`.

    `slots` is int32`[replicas, tokens]`: `page * page_size + offset`, or negative to store nothing.
    """

    def write(pages: jax.Array, entries: jax.Array, slots: jax.Array) -> jax.Array:
        _, kv_heads, page_size, entry_size = pages.shape
        page, offset = jnp.divmod(slots[:, None], page_size)
        # XLA would transpose the pool to scatter along two separate axes, so index flat rows.
        rows = (page * kv_heads + jnp.arange(kv_heads)) * page_size + offset
        flat = pages.reshape(-1, entry_size).at[rows]
        return flat.set(entries, mode="drop", wrap_negative_indices=False).reshape(pages.shape)

    entries = jnp.concatenate([key, value], axis=-1)
    in_specs = _PAGE_AXES, _TOKEN_AXES, _REPLICA_AXES
    return _map_replicas(write, in_specs, _PAGE_AXES, pages, entries, slots)


def copy_pages(pages: jax.Array, copies: jax.Array) -> jax.Array:
    """Copy pages within each replica. `copies` is int32`[replicas, count, (source, destination)]`.

    A negative destination copies nothing.
    """

    def copy(pages: jax.Array, copies: jax.Array) -> jax.Array:
        # Fused with the scatter, the gather would make XLA duplicate the whole pool.
        sources = jax.lax.optimization_barrier(pages[copies[:, 0]])
        return pages.at[copies[:, 1]].set(sources, mode="drop", wrap_negative_indices=False)

    return _map_replicas(copy, (_PAGE_AXES, _REPLICA_AXES), _PAGE_AXES, pages, copies)


def _map_replicas(
    function: Callable[..., jax.Array], in_specs: Any, out_specs: Any, *arguments: Any
) -> jax.Array:
    """Call `function` on each device's shard, without the leading axis of one replica."""

    def call_on_shard(*shards: Any) -> jax.Array:
        return function(*jax.tree.map(lambda array: array.squeeze(0), shards))[None]

    if jax.sharding.get_abstract_mesh().size <= 1:
        return call_on_shard(*arguments)
    mapped = jax.shard_map(call_on_shard, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return mapped(*arguments)
