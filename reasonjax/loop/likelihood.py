"""Imitation, which many methods end in: the mean of -log pi over responses' tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from reasonjax.batch import Batch, Example
from reasonjax.nn.params import Params
from reasonjax.nn.transformer import target_stats


def likelihood_loss(
    params: Params, _: Params | None, batch: Batch
) -> tuple[jax.Array, dict[str, jax.Array]]:
    stats = target_stats(params, batch)
    return -stats.logprob, {"entropy": stats.entropy}


def imitate(pairs: Sequence[tuple[Any, ...]], total: float = 1.0) -> list[Example]:
    """Examples from (prompt, response) ids. Their tokens' weights are equal and sum to `total`.

    A third item marks the tokens of the response that are given, and so are not imitated.
    """
    examples = [Example.continuation(*pair) for pair in pairs]
    weight = (
        {"weight": total / sum(len(example.parent) for example in examples)} if examples else {}
    )
    return [replace(example, values=example.values | weight) for example in examples]
