"""A Pallas TPU grid over the pairs of query and key blocks that the trees need.

The list of pairs is prefetched into scalar memory and its length is traced, so a masked pair costs
neither a copy nor a grid step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from reasonjax.kernels.attention.mask import (
    TreeMask,
    attends,
    needed_blocks,
    pad_length,
    true_indices,
)
from reasonjax.kernels.tpu_blocks import get_tpu_blocks, get_vmem_limit

type Ref = Any
type Refs = list[Ref]


class Place(NamedTuple):
    """The blocks of one grid step."""

    row: jax.Array
    head: jax.Array
    query_block: jax.Array
    kv_head: jax.Array
    key_block: jax.Array


class Step(NamedTuple):
    """What a kernel knows about its pair of blocks."""

    visible: jax.Array  # bool[keys, queries]
    first: jax.Array  # whether this is the first pair for the output block
    last: jax.Array


def _select_block_size(keys: int) -> int:
    """Small blocks waste less at a tree's edges; large ones keep the matrix unit busy."""
    return get_tpu_blocks().attention_rows // (4 if keys < 1024 else 2 if keys < 4096 else 1)


class Schedule(NamedTuple):
    """The order of a sweep. Outer blocks receive the output; inner blocks are summed over.

    The grid is (heads of the output, pairs, query heads per head of the output), and a pair is
    stored as its index in [rows, outer_blocks, inner_blocks].
    """

    by_key: bool
    outer_blocks: int
    inner_blocks: int
    group: int

    def locate(self, head: jax.Array, step: jax.Array, member: jax.Array, pairs: Ref) -> Place:
        pair = pairs[step]
        output, inner = lax.div(pair, self.inner_blocks), lax.rem(pair, self.inner_blocks)
        row, outer = lax.div(output, self.outer_blocks), lax.rem(output, self.outer_blocks)
        if self.by_key:
            return Place(row, head * self.group + member, inner, head, outer)
        return Place(row, head, outer, lax.div(head, self.group), inner)

    def bounds(self, pairs: Ref) -> tuple[jax.Array, jax.Array]:
        """Whether this grid step is the first, and the last, for its output block."""
        step, member = pl.program_id(1), pl.program_id(2)
        before, here, after = (
            lax.div(pairs[index], self.inner_blocks)
            for index in (jnp.maximum(step - 1, 0), step, step + 1)
        )
        first = ((step == 0) | (before != here)) & (member == 0)
        return first, (after != here) & (member == pl.num_programs(2) - 1)


def sweep(
    query_side: list[jax.Array],
    key_side: list[jax.Array],
    mask: TreeMask,
    interpret: bool,
    kernel: Callable[[Step, Refs, Refs, Refs], None],
    outputs: list[Any],
    *,
    by_key: bool,
) -> list[jax.Array]:
    """Call `kernel(step, inputs, outputs, sums)` on every needed pair of blocks.

    Arrays are [rows, tokens, heads, width]; `outputs` gives the results' shapes and dtypes.
    The kernel sees blocks of [width, tokens], with the query side's first in `inputs`, and for
    each output a float32 block in `sums` that starts at zero. Outputs belong to the keys if
    `by_key`, and else to the queries.
    """
    _, keys, kv_heads, _ = key_side[0].shape
    size, group = _select_block_size(keys), query_side[0].shape[2] // kv_heads
    needed = needed_blocks(mask, size, size)
    if by_key:
        # A key block that no query here sees still needs one visit, to write its zeros.
        needed = needed.swapaxes(1, 2)
        needed |= ~needed.any(-1, keepdims=True) & (jnp.arange(needed.shape[-1]) == 0)
    schedule = Schedule(by_key, needed.shape[1], needed.shape[2], group)
    # The extra entry lets the last pair look at its successor.
    pairs, count = true_indices(jnp.append(needed, False))

    def spec(shape: tuple[int | None, ...], index: Callable[[Place], tuple]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *grid: index(schedule.locate(*grid[:4])))

    def query_spec(array: jax.Array) -> pl.BlockSpec:
        shape = (None, None, array.shape[-1], size)
        return spec(shape, lambda at: (at.row, at.head, 0, at.query_block))

    def key_spec(array: jax.Array) -> pl.BlockSpec:
        shape = (None, None, array.shape[-1], size)
        return spec(shape, lambda at: (at.row, at.kv_head, 0, at.key_block))

    def body(pairs: Ref, scalars: Ref, trees: Ref, query_position: Ref, *refs: Refs) -> None:
        at = schedule.locate(pl.program_id(0), pl.program_id(1), pl.program_id(2), pairs)
        offset, window = scalars[0], None if mask.window is None else scalars[1]
        end, position = trees[:, :1], trees[:, 1:]
        i = offset + at.query_block * size + lax.broadcasted_iota(jnp.int32, (size, size), 1)
        j = at.key_block * size + lax.broadcasted_iota(jnp.int32, (size, size), 0)
        visible = attends(i, j, end, query_position[...] - position, window)
        step = Step(visible, *schedule.bounds(pairs))
        inputs, results, sums = refs

        @pl.when(step.first)
        def start() -> None:
            for ref in sums:
                ref[...] = jnp.zeros(ref.shape, ref.dtype)

        kernel(step, inputs, results, sums)

    def to_lanes(array: jax.Array) -> jax.Array:
        return pad_length(array, size).transpose(0, 2, 3, 1)

    results = pl.pallas_call(
        body,
        out_shape=[[jax.eval_shape(to_lanes, x) for x in outputs]],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(outputs[0].shape[2], count, group if by_key else 1),
            in_specs=[
                spec((None, size, 2), lambda at: (at.row, at.key_block, 0)),
                spec((None, 1, size), lambda at: (at.row, 0, at.query_block)),
                [*map(query_spec, query_side), *map(key_spec, key_side)],
            ],
            out_specs=[list(map(key_spec if by_key else query_spec, outputs))],
            scratch_shapes=[[pltpu.VMEM((x.shape[-1], size), jnp.float32) for x in outputs]],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary"),
            vmem_limit_bytes=get_vmem_limit(get_tpu_blocks().attention_vmem_bytes),
        ),
        interpret=interpret,
        name="tree_attention",
    )(
        pairs,
        jnp.stack([mask.offset] if mask.window is None else [mask.offset, mask.window]),
        pad_length(jnp.stack([mask.end, mask.position], -1), size),
        pad_length(mask.query_position, size)[:, None],
        [to_lanes(x) for x in query_side + key_side],
    )
    return [x.transpose(0, 3, 1, 2)[:, : outputs[0].shape[1]] for x in results[0]]
