"""From prompts to whole completions."""

import base64
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from reasonjax.errors import UserError
from reasonjax.model import Model
from reasonjax.progress import show_generation_progress
from reasonjax.sampler import scripts
from reasonjax.sampler.coroutines import run_coroutines
from reasonjax.sampler.engine import create_engine, get_request_seed
from reasonjax.sampler.sequence import RequestSeed
from reasonjax.sampler.thinking import think
from reasonjax.sampler.types import Completion, Sampling
from reasonjax.sampler.weights import get_host_model
from reasonjax.sharding import hosts


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    *,
    samples: int = 1,
    key: jax.Array,
) -> list[list[Completion]]:
    """Return `samples` completions of each prompt. Every host passes, and gets, the whole list.

    Each sample has its own random stream, so batching and layout do not change what is drawn.
    """
    if not prompts:
        return []
    check_lengths(model, prompts, sampling)
    if sampling.thought_limit is not None:
        replies = [reply_to(model, prompt, sampling) for prompt in prompts for _ in range(samples)]
        completions = run_coroutines(model, replies, key)
    else:
        seed, indices = get_request_seed(key), range(len(prompts) * samples)
        host_model = get_host_model(model) if jax.process_count() > 1 else None
        if host_model is None:
            completions = _generate_samples(model, prompts, sampling, samples, seed, indices)
        else:  # hosts decode independently, and meet only at the end
            records = hosts.share_map(
                lambda share: [
                    _to_record(completion)
                    for completion in _generate_samples(
                        host_model, prompts, sampling, samples, seed, share
                    )
                ],
                indices,
            )
            completions = list(map(_from_record, records))
    return [list(group) for group in itertools.batched(completions, samples)]


def _generate_samples(
    model: Model,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    group_size: int,
    seed: RequestSeed,
    indices: Sequence[int],
) -> list[Completion]:
    """Return the samples with the consecutive `indices`, counted across all groups."""
    engine, first_indices = create_engine(model, len(indices)), {}
    for prompt_index, members in itertools.groupby(indices, lambda index: index // group_size):
        first, *others = members
        request_id = engine.add_request(
            prompts[prompt_index],
            sampling,
            seed=seed._replace(stream=first),
            sample_count=1 + len(others),
        )
        first_indices[request_id] = first
    completions: dict[int, Completion] = {}
    with show_generation_progress(len(indices), sampling.max_tokens) as advance:
        while engine.has_unfinished_requests:
            outputs = engine.run_step()
            finished = {
                first_indices[output.request_id] + output.sample_index: output.completion
                for output in outputs
                if output.completion
            }
            completions |= finished
            advance(sum(len(output.new_tokens) for output in outputs), len(finished))
    return [completions[index] for index in indices]


def _to_record(completion: Completion) -> list[Any]:
    tokens, logprobs = (
        base64.b64encode(array.tobytes()).decode()
        for array in (completion.tokens, completion.logprobs)
    )
    return [tokens, logprobs, completion.text, completion.stop_reason]


def _from_record(record: list[Any]) -> Completion:
    tokens, logprobs = (bytearray(base64.b64decode(text)) for text in record[:2])
    return Completion(
        np.frombuffer(tokens, np.int32), np.frombuffer(logprobs, np.float32), *record[2:]
    )


def reply_to(model: Model, prompt: Sequence[int], sampling: Sampling) -> scripts.Script[Completion]:
    reply = scripts.Reply(model, prompt)
    reason, thought = yield from think(reply, sampling, reply.draw)
    return reply.completion(reason, thought_tokens=thought)


def check_lengths(model: Model, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
    context, limit = model.params.spec.context, sampling.thought_limit
    thought = "" if limit is None else f" and a thought of {limit}"
    for number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) <= context - sampling.room:
            raise UserError(
                f"Prompt {number} has {len(prompt)} tokens. It needs at least one, and with "
                f"--max-tokens {sampling.max_tokens}{thought} must fit the model's context of "
                f"{context}."
            )
