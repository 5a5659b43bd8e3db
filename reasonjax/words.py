"""Give a model more tokens: words that it cannot spell, or markers."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from reasonjax.batch import bucket
from reasonjax.model import Model
from reasonjax.nn import params as weights
from reasonjax.nn.params import Tree
from reasonjax.text.markers import MARKERS


def with_words(model: Model, words: Iterable[str]) -> Model:
    """The same model, with a fresh token for each of `words` that its tokenizer cannot spell."""
    return _with_tokens(model, [word for word in words if not model.tokenizer.spells(word)])


def with_markers(model: Model) -> Model:
    """The same model, with a token for each marker of thoughts, actions and observations.

    A new one starts as the mean of the pieces that spelled it, so it upsets no prediction. No
    hidden state could make that row beat all its pieces, so under an adapter, which freezes it, it
    gets noise too.
    """
    old = model.tokenizer
    missing = [marker for marker in MARKERS if not old.has_token(marker)]
    model = _with_tokens(model, missing)
    pieces = {model.tokenizer.token(one): old.quoted(one) for one in missing if old.spells(one)}
    if not pieces:
        return model

    def averaged(table: jax.Array) -> jax.Array:
        rows = jnp.stack([table[np.array(ids)].mean(axis=0) for ids in pieces.values()])
        if model.params.lora:
            rows += table.std() * jax.random.normal(jax.random.key(0), rows.shape)
        return table.at[np.array(list(pieces))].set(rows)

    tree = dict(model.params.weights)
    for name in sorted(tree.keys() & {"embedding", "output"}):
        tree[name] = jax.jit(averaged, out_shardings=tree[name].sharding)(tree[name])
    return dataclasses.replace(model, params=model.params.replace(weights=tree))


def _with_tokens(model: Model, words: list[str]) -> Model:
    tokenizer = model.tokenizer.with_words(words)
    if tokenizer is model.tokenizer:
        return model
    spec, tree = model.params.spec, model.params.weights
    if tokenizer.words > spec.vocab_size:  # or else the tables' spare rows are used
        spec = dataclasses.replace(spec, vocab_size=bucket(tokenizer.words, 64))
        declared = weights.declare(spec)
        tables = {name: declared[name] for name in ("embedding", "output") if name in declared}
        fresh = weights.initialise(tables, jax.random.key(0), model.mesh)
        tree = tree | jax.jit(_overlaid, out_shardings=weights.shardings(tables, model.mesh))(
            fresh, tree
        )
    params = model.params.replace(spec=spec, words=tokenizer.words, weights=tree)
    return dataclasses.replace(model, params=params, tokenizer=tokenizer)


def _overlaid(fresh: Tree, old: Tree) -> Tree:
    return {name: table.at[: len(old[name])].set(old[name]) for name, table in fresh.items()}


def with_thought_markers(model: Model) -> Model:
    """A model keeps any markers of its own."""
    return model if model.tokenizer.has_token("</think>") else with_markers(model)
