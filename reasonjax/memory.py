"""Refuse what cannot fit in this machine's memory. On a CPU, running out kills without a word."""

import os

import jax

from reasonjax.batch import Batch
from reasonjax.errors import UserError
from reasonjax.nn.params import Params, count, declare
from reasonjax.nn.spec import ModelSpec


def require_weights_fit(name: str, spec: ModelSpec, copies: int = 1) -> None:
    """Training keeps four copies in float32: weights, gradients and two moments."""
    remedy = "Use a smaller model" + ", --lora-rank" * (copies > 1) + " or a larger machine."
    _require(4 * copies * count(declare(spec)), f"The weights of {name}", remedy)


def require_batch_fits(params: Params, batch: Batch) -> None:
    """By a lower bound: the products that each layer keeps for the backward pass."""
    spec, size = params.spec, 4 if params.compute.dtype == "float32" else 2
    kept = 3 * spec.width + 2 * spec.mlp_width
    numbers = kept + spec.layers * (spec.width if params.compute.remat else kept)
    rows, length = batch.rows.tokens.shape
    remedy = "Lower --rows-per-device or --row-length, or set --remat on. The gradient is the same."
    _require(rows * length * numbers * size, f"{rows:,} rows of {length:,} tokens", remedy)


def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _require(needed: int, what: str, remedy: str) -> None:
    memory = physical_bytes() * jax.process_count()
    if jax.default_backend() == "cpu" and needed > memory:
        raise UserError(
            f"{what} need at least {needed / 2**30:,.0f} GiB of memory, and there are "
            f"{memory / 2**30:,.0f}. {remedy}"
        )
