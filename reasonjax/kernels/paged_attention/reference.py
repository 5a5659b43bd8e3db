"""Dense attention over the whole pool: the definition that the other versions are checked by."""

import jax
import jax.numpy as jnp

from reasonjax.kernels.attention.softmax import Scoring
from reasonjax.kernels.paged_attention.reads import PageReads, ReadFields, get_visibility


def attend(
    query: jax.Array,
    pages: jax.Array,
    positions: jax.Array,
    reads: tuple[PageReads, ...],
    window: jax.Array | None,
    scoring: Scoring,
) -> jax.Array:
    """Return one replica's output. Arrays are those of `paged_attention` without that axis."""
    (query_count, _, head_dim), (page_count, kv_heads, page_size, _) = query.shape, pages.shape
    visible = jnp.zeros((query_count, page_count, page_size), bool)
    for read_list in reads:
        fields = ReadFields(*read_list.entries[:, :, None, None])
        query_index = jnp.arange(read_list.tile_size)[:, None]
        token = fields.tile * read_list.tile_size + query_index
        offsets = jnp.arange(page_size)
        mask = get_visibility(fields, query_index, positions[token], offsets, window)
        visible = visible.at[token[..., 0], fields.page[..., 0]].max(mask)
    keys, values = jnp.split(pages, 2, axis=-1)
    grouped = query.reshape(query_count, kv_heads, -1, head_dim)
    scores = scoring(
        jnp.einsum("qkgd,pksd->qkgps", grouped, keys, preferred_element_type="float32")
    )
    weights = jax.nn.softmax(scores, axis=(-2, -1), where=visible[:, None, None])
    return jnp.einsum("qkgps,pksd->qkgd", weights.astype(query.dtype), values).reshape(query.shape)
