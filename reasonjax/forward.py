"""Run a model over examples without training it: log-probs, or a head's scores."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from reasonjax.batch import Batch, Example
from reasonjax.model import Model
from reasonjax.nn.params import Params
from reasonjax.nn.transformer import target_stats, term_states
from reasonjax.nn.work import record_work
from reasonjax.sharding import hosts
from reasonjax.update import count_tokens_and_terms, place_batch, precompile, tune_for_cpu

# Something at each term, `[rows, slots, ...]`. It must be hashable: it keys the compiled program.
type Reader = Callable[[Params, Batch], jax.Array]


def read(model: Model, examples: Sequence[Example], reader: Reader) -> list[np.ndarray]:
    """`[terms, ...]` for each example, on every host. Shared beginnings are computed once."""
    if not examples:
        return []
    ends = np.cumsum([len(example.parent) for example in examples])
    numbers = (
        np.arange(end - len(one.parent), end) + 1 for one, end in zip(examples, ends, strict=True)
    )
    batches = model.pack(
        [
            dataclasses.replace(example, values=example.values | {"term": term})
            for example, term in zip(examples, numbers, strict=True)
        ]
    )
    terms = np.concatenate([batch.values["term"] for batch in batches])
    values = np.concatenate([hosts.fetch(output) for output in _start(model, batches, reader)])
    return np.split(values[terms > 0][np.argsort(terms[terms > 0])], ends[:-1])


def start_states(model: Model, examples: Sequence[Example]) -> list[jax.Array]:
    """The terms' hidden states in each of `model.pack(examples)`. It does not wait for them."""
    bare = [dataclasses.replace(example, values={}) for example in examples]
    return _start(model, model.pack(bare), term_states)


def _start(model: Model, batches: list[Batch], reader: Reader) -> list[jax.Array]:
    for tokens, terms in map(count_tokens_and_terms, batches):
        record_work(model.params.spec, tokens, terms * isinstance(reader, TargetLogprobs))
    with jax.set_mesh(model.mesh), model.params.compute.precision():
        program = tune_for_cpu(_read, model.params, static_argnames="reader")
        lower = partial(program.lower, model.params, reader=reader)
        precompile(lower, batches[0], model.get_shapes_to_compile(batches[0]), model.mesh)
        return [
            program(model.params, place_batch(batch, model.mesh), reader=reader)
            for batch in batches
        ]


@partial(jax.jit, static_argnames="reader")
def _read(params: Params, batch: Batch, reader: Reader) -> jax.Array:
    return reader(params, batch)


@dataclass(frozen=True)
class TargetLogprobs:
    temperature: float = 1.0

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        return target_stats(params, batch, temperature=self.temperature).logprob


def logprobs(
    model: Model, examples: Sequence[Example], temperature: float = 1.0
) -> list[np.ndarray]:
    """The log-prob of each target of each example."""
    return read(model, examples, TargetLogprobs(temperature))
