"""Dense attention: the definition that the other implementations are checked against."""

import jax
import jax.numpy as jnp

from reasonjax.kernels.attention.mask import TreeMask, attends
from reasonjax.kernels.attention.softmax import MASKED, Scoring


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: TreeMask, scoring: Scoring
) -> jax.Array:
    rows, queries, _, head_dim = query.shape
    _, keys, kv_heads, _ = key.shape
    i, j = mask.offset + jnp.arange(queries)[:, None], jnp.arange(keys)
    distance = mask.query_position[:, :, None] - mask.position[:, None]
    visible = attends(i, j, mask.end[:, None], distance, mask.window)

    grouped = query.reshape(rows, queries, kv_heads, -1, head_dim)
    products = jnp.einsum("rikgd,rjkd->rkgij", grouped, key, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scoring(products), MASKED))
    return jnp.einsum("rkgij,rjkd->rikgd", weights.astype(value.dtype), value).reshape(query.shape)
