"""The Pallas TPU kernels. Logits exist only in VMEM, a block at a time.

Both kernels walk a grid of (token blocks, word blocks, width blocks). They add up a block's
products over the width, and on the last width block hand them to the shared mathematics. Since
the width is split too, the VMEM that they need does not grow with the model.

Blocks at the edges overhang the arrays and hold arbitrary values there. Overhanging tokens stay
in their own columns, which are never written back; words and features are masked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from reasonjax.kernels.logprobs import softmax
from reasonjax.kernels.logprobs.blocks import Blocks
from reasonjax.kernels.logprobs.softmax import Factors, Options, Summary, Sums
from reasonjax.kernels.tpu_blocks import LANES, get_vmem_limit, round_up

type Refs = Any  # a pytree of references to blocks in VMEM


def sums(models: list[Factors], targets: Array, words: Array, options: Options) -> list[Sums]:
    """Each model's sums over the first `words` words."""
    tokens, _ = _block_shape(models, options.blocks)

    def finish(
        out: Refs, products: list[Array], targets: Array, words: Array, is_first: Array
    ) -> None:
        @pl.when(is_first)
        def _() -> None:
            _store(out, [softmax.no_sums(tokens) for _ in models])

        _store(out, softmax.add_block(_load(out), products, targets, words, options))

    shapes = [jax.eval_shape(lambda: softmax.no_sums(targets.size)) for _ in models]
    specs = jax.tree.map(lambda _: _row_spec(tokens), shapes)
    return _call(finish, models, targets, words, (), shapes, specs, options.blocks, "arbitrary")


def slopes(
    chunk: list[Factors],
    targets: Array,
    words: Array,
    summary: Summary,
    cotangent: Summary,
    options: Options,
) -> Array:
    """The gradient with respect to a chunk's products: [words, tokens], in the head's type."""
    tokens, rows = _block_shape(chunk, options.blocks)

    def finish(
        out: Refs, products: list[Array], targets: Array, words: Array, _: Array, *known: Summary
    ) -> None:
        block = softmax.block_slopes(products, targets, words, known[0], known[1], options)
        out[...] = block.astype(out.dtype)

    head = chunk[0].head
    shape = jax.ShapeDtypeStruct((len(head), targets.size), head.dtype)
    spec = pl.BlockSpec((rows, tokens), lambda i, j, k: (j, i))
    known = summary, cotangent
    return _call(finish, chunk, targets, words, known, shape, spec, options.blocks, "parallel")


def estimate_vmem_bytes(blocks: Blocks) -> int:
    """An estimate for the costliest case: the backward kernel with a reference."""
    buffers, models = 2, 2
    operands = buffers * models * (blocks.tokens + blocks.words) * max(2 * blocks.width, 4 * LANES)
    per_token_rows = buffers * 16 * 8 * 4 * blocks.tokens  # at most 16, each padded to 8 rows
    temporaries = 6
    logits = (models + buffers + temporaries) * 4 * blocks.tokens * blocks.words
    return operands + per_token_rows + logits


def _call(
    finish: Callable[..., None],
    models: list[Factors],
    targets: Array,
    words: Array,
    per_token: tuple[Summary, ...],
    out_shape: Any,
    out_specs: Any,
    blocks: Blocks,
    word_order: Any,
) -> Any:
    """Run `finish(out, products, targets, words, is_first, *per_token)` on each block."""
    tokens, rows = _block_shape(models, blocks)
    widths = [model.head.shape[1] for model in models]
    features = [_block_width(model.head, blocks) for model in models]
    depth = max(map(pl.cdiv, widths, features))

    def kernel(
        factors: Refs, targets: Refs, words: Refs, per_token: Refs, out: Refs, *products: Refs
    ) -> None:
        first, step = pl.program_id(1) * rows, pl.program_id(2)
        for model, product, width in zip(factors, products, widths, strict=True):
            _accumulate(model, product, width, step)

        @pl.when(step == depth - 1)
        def _() -> None:
            place = targets[...] - first, words[0] - first, first == 0
            finish(out, _load(list(products)), *place, *_load(per_token))

    call = partial(
        pl.pallas_call,
        kernel,
        [out_shape],
        grid=(pl.cdiv(targets.size, tokens), pl.cdiv(len(models[0].head), rows), depth),
        in_specs=[
            [_factor_specs(tokens, rows, *sizes) for sizes in zip(features, widths, strict=True)],
            _row_spec(tokens),
            pl.BlockSpec(memory_space=pltpu.SMEM),
            jax.tree.map(lambda _: _row_spec(tokens), per_token),
        ],
        out_specs=[out_specs],
        scratch_shapes=[pltpu.VMEM((rows, tokens), jnp.float32) for _ in models],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", word_order, "arbitrary"),
            vmem_limit_bytes=get_vmem_limit(estimate_vmem_bytes(blocks)),
        ),
    )
    arguments = models, targets, words.reshape(1), per_token
    return lax.platform_dependent(*arguments, tpu=call(), default=call(interpret=True))[0]


def _accumulate(model: Refs, product: Refs, width: int, step: Array) -> None:
    """Add one width block's share to `product`."""
    features = model.head.shape[1]

    def load(ref: Refs) -> Array:
        if width % features == 0:
            return ref[...]
        exists = lax.broadcasted_iota(jnp.int32, ref.shape, 1) < width - step * features
        # Selecting in 32 bits gives the values the mask's register layout.
        return jnp.where(exists, ref[...].astype(jnp.float32), 0).astype(ref.dtype)

    @pl.when(step == 0)
    def _() -> None:
        product[...] = jnp.zeros_like(product)

    @pl.when(step * features < width)  # the narrower model finishes first
    def _() -> None:
        product[...] += softmax.multiply(load(model.hidden), load(model.head))


def _block_shape(models: list[Factors], blocks: Blocks) -> tuple[int, int]:
    """Tokens and words in a block: whole tiles, and no more of them than the arrays need."""
    hidden, head = models[0]
    tokens = min(blocks.tokens, round_up(len(hidden), LANES))
    return tokens, min(blocks.words, round_up(len(head), LANES))


def _block_width(head: Array, blocks: Blocks) -> int:
    """Features in a block: the width split evenly into as few parts as fit."""
    width = head.shape[1]
    most = max(blocks.width * 2 // head.dtype.itemsize // LANES, 1) * LANES
    return width if width <= most else round_up(pl.cdiv(width, pl.cdiv(width, most)), LANES)


def _factor_specs(tokens: int, rows: int, features: int, width: int) -> tuple[Any, Any]:
    last = pl.cdiv(width, features) - 1
    hidden: Any = pl.BlockSpec((tokens, features), lambda i, j, k: (i, jnp.minimum(k, last)))
    head: Any = pl.BlockSpec((rows, features), lambda i, j, k: (j, jnp.minimum(k, last)))
    return Factors(hidden, head)


def _row_spec(tokens: int) -> pl.BlockSpec:
    return pl.BlockSpec((1, tokens), lambda i, j, k: (0, i))


def _load(refs: Refs) -> Any:
    return jax.tree.map(lambda ref: ref[...], refs)


def _store(refs: Refs, values: Any) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[...] = value
