"""A randomly initialized model of any architecture, which needs no download."""

from collections.abc import Iterable
from typing import cast

import jax
from jax.sharding import Mesh

from reasonjax.model import Model
from reasonjax.nn.params import Compute, Params, declare, initialise
from reasonjax.nn.spec import ModelSpec
from reasonjax.text.tokenizer import Tokenizer


class _MockTokenizer:
    """It has no end token, so every response runs to its limit."""

    end_ids = ()

    def __init__(self, vocab_size: int) -> None:
        self.words = vocab_size

    def decode(self, _: Iterable[int]) -> str:
        return ""


def create_random_model(
    spec: ModelSpec, compute: Compute, mesh: Mesh, rollout_mesh: Mesh, matrix_dtype: str = "float32"
) -> Model:
    """Return a model whose weights are the same on every host and layout."""
    weights = initialise(declare(spec), jax.random.key(0), mesh, matrix_dtype)
    params = Params(spec, spec.vocab_size, weights, compute=compute)
    tokenizer = cast(Tokenizer, _MockTokenizer(spec.vocab_size))
    return Model("random", params, tokenizer, mesh, rollout_mesh)
