"""Tree attention as Pallas TPU kernels.

JAX's splash attention takes a traced mask only as a dense array, which is quadratic in the row.

Tokens lie along the lanes: blocks are [head_dim, tokens] and scores are [keys, queries]. A head of
64 then fills its registers, and a value per query is one compact row.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from reasonjax.kernels.attention import softmax
from reasonjax.kernels.attention.mask import (
    TreeMask,
)
from reasonjax.kernels.attention.softmax import MASKED, Scoring
from reasonjax.kernels.attention.sweep import Refs, Step, sweep


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: TreeMask,
    scoring: Scoring,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp of each query's scores as [rows, queries, heads, 1]."""
    per_query = jax.ShapeDtypeStruct((*query.shape[:-1], 1), jnp.float32)
    run = partial(sweep, [query], [key, value], mask, interpret)
    out, logsumexp = run(partial(_forward_kernel, scoring), [query, per_query], by_key=False)
    return out, logsumexp


def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: TreeMask,
    d_out: jax.Array,
    logsumexp: jax.Array,
    delta: jax.Array,
    scoring: Scoring,
    *,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    """The gradients of query, key and value.

    An output block must be finished in consecutive steps, so queries and keys each take a sweep.
    """
    run = partial(sweep, [query, d_out, logsumexp, delta], [key, value], mask, interpret)
    return (
        *run(partial(_gradient_kernel, scoring, False), [query], by_key=False),
        *run(partial(_gradient_kernel, scoring, True), [key, value], by_key=True),
    )


def _forward_kernel(scoring: Scoring, step: Step, inputs: Refs, outputs: Refs, sums: Refs) -> None:
    query, key, value = (ref[...] for ref in inputs)
    # The second output holds the running peak until it becomes the log-sum-exp.
    (out_ref, peak_ref), (sum_ref, total_ref) = outputs, sums

    @pl.when(step.first)
    def start() -> None:
        peak_ref[...] = jnp.full(peak_ref.shape, MASKED, jnp.float32)

    scores = scoring(_dot(key, query, 0, 0))
    peak, total, weights, decay = softmax.extend(
        peak_ref[...], total_ref[...], scores, step.visible, 0
    )
    peak_ref[...], total_ref[...] = peak, total
    sum_ref[...] = decay * sum_ref[...] + _dot(value, weights, 1, 0)

    @pl.when(step.last)
    def finish() -> None:
        out_ref[...] = (sum_ref[...] / total).astype(out_ref.dtype)
        peak_ref[...] = peak + jnp.log(total)


def _gradient_kernel(
    scoring: Scoring, by_key: bool, step: Step, inputs: Refs, outputs: Refs, sums: Refs
) -> None:
    query, d_out, logsumexp, delta, key, value = (ref[...] for ref in inputs)
    weights, d_products = softmax.differentiate(
        _dot(key, query, 0, 0), step.visible, _dot(value, d_out, 0, 0), logsumexp, delta, scoring
    )
    if by_key:
        sums[0][...] += _dot(query, d_products, 1, 1)
        sums[1][...] += _dot(d_out, weights, 1, 1)
    else:
        sums[0][...] += _dot(key, d_products, 1, 0)

    @pl.when(step.last)
    def finish() -> None:
        for out_ref, sum_ref in zip(outputs, sums, strict=True):
            out_ref[...] = sum_ref[...].astype(out_ref.dtype)


def _dot(left: jax.Array, right: jax.Array, left_axis: int, right_axis: int) -> jax.Array:
    axes = (((left_axis,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right.astype(left.dtype), axes, preferred_element_type=jnp.float32)
