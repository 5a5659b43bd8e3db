"""The inference engine: continuous batching over a paged KV cache."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from reasonjax.batch import power_of_two
from reasonjax.errors import UserError
from reasonjax.model import Model
from reasonjax.nn.params import Params
from reasonjax.nn.work import record_work
from reasonjax.progress import announce_long_compilations
from reasonjax.sampler.config import (
    REFILL_FRACTION,
    EngineConfig,
    choose_engine_config,
    estimate_pool_tokens,
)
from reasonjax.sampler.model_runner import ModelRunner
from reasonjax.sampler.programs import DecodeLimits
from reasonjax.sampler.scheduler import Scheduler
from reasonjax.sampler.sequence import RequestSeed, SequenceState
from reasonjax.sampler.stats import EngineStats, record_engine_stats
from reasonjax.sampler.stops import STOPPED, StopTable, build_completion
from reasonjax.sampler.types import Completion, Sampling
from reasonjax.sampler.weights import prepare_weights
from reasonjax.sharding.axes import shards


class RequestOutput(NamedTuple):
    """What one sample gained in an engine step."""

    request_id: int
    sample_index: int
    new_tokens: list[int]
    policy_version: int  # of the weights that generated `new_tokens`
    completion: Completion | None  # once the sample has finished


def get_default_config(model: Model) -> EngineConfig:
    params = model.params
    return choose_engine_config(params.spec, jax.default_backend(), params.compute.kernels)


def get_request_seed(key: jax.Array) -> RequestSeed:
    return RequestSeed(tuple(np.asarray(jax.random.key_data(key)).tolist()), stream=0)


def check_positions(sequences: Sequence[Sequence[int]], positions: Sequence[Sequence[int]]) -> None:
    for index, (tokens, indices) in enumerate(zip(sequences, positions, strict=True)):
        if not len(indices) or np.diff([-1, *indices, len(tokens)]).min() < 1:
            raise UserError(
                f"Sequence {index} has the positions {list(indices)}. It needs at least one, and "
                f"they must ascend from 0 to at most {len(tokens) - 1}."
            )


class InferenceEngine:
    """Generates for many requests at once. Every host of the model's mesh makes the same calls.

    A sample's tokens depend only on its prompt, sampling parameters and seed, apart from rounding.
    The KV pool is allocated at the first step, and freed with the engine or by `reset`.

    Args:
        model: After a training step, which reuses its weights' memory, call `update_weights`.
        config: By default, `get_default_config(model)`.
    """

    def __init__(self, model: Model, config: EngineConfig | None = None) -> None:
        announce_long_compilations()
        self.config = config or get_default_config(model)
        self.policy_version = 0
        self._runner = ModelRunner(prepare_weights(model), model.rollout_mesh, self.config)
        self._model = dataclasses.replace(model, params=model.params.replace(weights=None))
        # A request that needs more than the first limit raises it, up to the second.
        fixed_count = self.config.max_page_count
        self._max_page_count, self._page_limit = (
            (fixed_count, fixed_count) if fixed_count else self._runner.measure_page_limits()
        )
        self._request_ids = itertools.count()
        self._hidden_states: dict[SequenceState, list[np.ndarray]] = {}
        self.reset()

    @property
    def has_unfinished_requests(self) -> bool:
        return self._scheduler.sequence_count > 0

    def add_request(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        *,
        seed: int | RequestSeed = 0,
        sample_count: int = 1,
        max_tokens: int | None = None,
        is_continuation: bool = False,
    ) -> int:
        """Queue `sample_count` samples of a prompt, and return the request's id.

        Args:
            prompt_ids: At least one token.
            sampling: Its thinking budget is applied by `generate`, and refused here.
            seed: Decides the samples. Sample i of a `RequestSeed` uses its stream plus i.
            sample_count: The samples share the prompt's pages.
            max_tokens: A limit in place of `sampling.max_tokens`.
            is_continuation: Go to the front of the queue, before the cached prefix is evicted.
        """
        max_tokens = sampling.max_tokens if max_tokens is None else max_tokens
        if min(max_tokens, sample_count) < 1:
            raise UserError(
                f"max_tokens is {max_tokens} and sample_count is {sample_count}; "
                "each must be at least 1."
            )
        if sampling.thought_limit is not None:
            raise UserError("The engine applies no thinking budget. Use sampler.generate for one.")
        tokens = self._reserve_capacity(prompt_ids, max_tokens)
        seed = seed if isinstance(seed, RequestSeed) else get_request_seed(jax.random.key(seed))
        request_id, stop_offset = next(self._request_ids), self._stop_table.get_offset(sampling)
        sequences = [
            SequenceState(
                list(tokens),
                max_tokens,
                sampling,
                seed._replace(stream=seed.stream + index),
                stop_offset,
                request_id=request_id,
                sample_index=index,
            )
            for index in range(sample_count)
        ]
        waiting = self._scheduler.waiting
        (waiting.extendleft if is_continuation else waiting.extend)(sequences)
        return request_id

    def run_step(self, max_steps: int | None = None) -> list[RequestOutput]:
        """Fill free slots, prefill them, and decode up to `max_steps` tokens for each sequence.

        Returns:
            An output for every sample that ran: none, if the step was spent on prefill.
            `max_steps` is at most, and by default, `config.steps_per_dispatch`.
        """
        if max_steps is not None and max_steps < 1:
            raise UserError(f"max_steps is {max_steps}; it must be at least 1.")
        if not self.has_unfinished_requests:
            return []
        step_count = min(
            max_steps or self.config.steps_per_dispatch, self.config.steps_per_dispatch
        )
        runner, stats = self._runner, EngineStats()
        if not runner.page_count:
            self._resize_pool(self._estimate_page_count())
        for manager in self._scheduler.managers:
            retains = self.config.retain_prefixes
            manager.eviction_threshold = self._max_page_count if retains else runner.page_count
        schedules = self._scheduler.schedule(step_count, stats)
        used_count = max(len(manager.reference_counts) for manager in self._scheduler.managers)
        if used_count > runner.page_count:
            self._resize_pool(max(power_of_two(used_count), self._estimate_page_count()))
        runner.copy_pages([schedule.copies_before_prefill for schedule in schedules])
        states = runner.prefill([schedule.prefills for schedule in schedules])
        runner.copy_pages([schedule.copies_after_prefill for schedule in schedules])
        self._hidden_states |= states
        for sequence in states:
            self._scheduler.release(sequence)
        is_filling = self._scheduler.waiting and self._scheduler.is_prefill_full(stats)
        should_decode = any(self._scheduler.running) and not is_filling
        outputs = self._decode(step_count, stats) if should_decode else []
        generated = stats.generated_tokens
        record_work(runner.params.spec, stats.prefill_tokens + generated, generated)
        record_engine_stats(stats)
        return outputs

    def compute_hidden_states(
        self, sequences: Sequence[Sequence[int]], positions: Sequence[Sequence[int]]
    ) -> list[np.ndarray]:
        """Return each sequence's final hidden states at its ascending `positions`.

        Only the tokens before a sequence's first position can come from the prefix cache. The
        engine must have no unfinished requests.
        """
        check_positions(sequences, positions)
        if self.has_unfinished_requests:
            raise UserError("compute_hidden_states needs an engine with no unfinished requests.")
        requests = [
            SequenceState(
                self._reserve_capacity(tokens[: indices[-1] + 1], 0), state_positions=tuple(indices)
            )
            for tokens, indices in zip(sequences, positions, strict=True)
        ]
        self._scheduler.waiting.extend(requests)
        while self.has_unfinished_requests:
            self.run_step()
        return [np.stack(self._hidden_states.pop(request)) for request in requests]

    def update_weights(self, params: Params, policy_version: int) -> None:
        """Serve `params`, laid out as the model's, from the next step on.

        Cached prefixes are dropped, and unfinished samples are prefilled again with these weights.
        """
        self._runner.params = self._model.params  # frees the old copy before the new one is made
        self._runner.params = prepare_weights(dataclasses.replace(self._model, params=params))
        self.policy_version = policy_version
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forget all keys and values. Unfinished samples are prefilled again."""
        self._scheduler.clear_cache()

    def reset(self) -> None:
        """Abort all requests and free the KV pool."""
        self._runner.free_pool()
        self._scheduler = Scheduler(self.config, self._runner.replica_count, self._max_page_count)
        self._stop_table = StopTable(self._model.tokenizer)
        self._hidden_states.clear()

    def _reserve_capacity(self, prompt_ids: Sequence[int], max_tokens: int) -> list[int]:
        """Return the prompt as a list, once it is known that the request can run alone."""
        tokens, spec = list(map(int, prompt_ids)), self._model.params.spec
        size = f"{len(tokens):,} prompt tokens and {max_tokens:,} to generate"
        if not 0 < len(tokens) <= spec.context - max_tokens:
            raise UserError(
                f"A request has {size}. It needs a prompt, and must fit the model's context of "
                f"{spec.context:,}."
            )
        if not 0 <= min(tokens) <= max(tokens) < spec.vocab_size:
            raise UserError(f"A prompt has token ids outside 0 to {spec.vocab_size - 1}.")
        capacity = max(self._page_limit - 1, 0) * self.config.page_size
        if len(tokens) + max_tokens > capacity:
            raise UserError(
                f"A request has {size}, and free memory holds a KV cache of {capacity:,} tokens. "
                "Lower --max-tokens, or use a layout with more tensor shards."
            )
        if (
            page_count := self.config.count_pages(len(tokens) + max_tokens) + 1
        ) > self._max_page_count:
            self._max_page_count = page_count
            for manager in self._scheduler.managers:
                manager.max_page_count = page_count
        return tokens

    def _estimate_page_count(self) -> int:
        scheduler = self._scheduler
        sequences = [*scheduler.waiting, *itertools.chain(*scheduler.running)]
        concurrent = min(math.ceil(len(sequences) / len(scheduler.running)), self.config.slot_count)
        max_tokens = max(sequence.max_tokens for sequence in sequences)
        if limits := self._model.step_limits:  # they cover later pieces and steps too
            longest = limits.max_response_length + limits.max_prompt_length // limits.group_size
            max_tokens = max(max_tokens, longest)
        return self.config.count_pages(
            estimate_pool_tokens(
                concurrent, max_tokens, self._runner.token_bytes, self._model.params.spec.context
            )
        )

    def _resize_pool(self, page_count: int) -> None:
        self._runner.resize_pool(min(page_count, self._max_page_count))
        if self._model.step_limits and not self.config.retain_prefixes:
            self._runner.compile_programs(self._stop_table.transitions)

    def _decode(self, step_count: int, stats: EngineStats) -> list[RequestOutput]:
        scheduler, config = self._scheduler, self.config
        batches = [
            sorted(running, key=lambda sequence: sequence.pages) for running in scheduler.running
        ]
        batch_size, running_count = (
            config.get_batch_size(max(map(len, batches))),
            sum(map(len, batches)),
        )
        if scheduler.waiting:
            min_live_count = math.ceil(REFILL_FRACTION * running_count)
        else:  # until the next smaller batch would hold the rest
            smaller = max(
                (size for size in config.decode_batch_sizes if size < batch_size), default=0
            )
            min_live_count = smaller + 1
        limits = DecodeLimits(np.int32(step_count), np.int32(min_live_count))
        state = self._runner.decode(batches, batch_size, self._stop_table.transitions, limits)
        stats.decode_steps, stats.generated_tokens = int(state.step), int(state.lengths.sum())
        stats.decode_slots = stats.decode_steps * batch_size * len(batches)
        if scheduler.waiting:
            stats.saturated_slots = stats.decode_steps * config.slot_count * len(batches)
            stats.saturated_tokens = stats.generated_tokens
        fields = state.lengths, state.stop_states, state.tokens, state.logprobs
        return [
            self._append_tokens(sequence, stop_state, tokens[:length], logprobs[:length])
            for batch, *rows in zip(batches, *(field.tolist() for field in fields), strict=True)
            for sequence, length, stop_state, tokens, logprobs in zip(batch, *rows, strict=False)
        ]

    def _append_tokens(
        self, sequence: SequenceState, stop_state: int, tokens: list[int], logprobs: list[float]
    ) -> RequestOutput:
        sequence.tokens += tokens
        sequence.logprobs += logprobs
        sequence.stop_state, completion = stop_state, None
        if stop_state >= STOPPED or not sequence.remaining_tokens:
            self._scheduler.release(sequence)
            generated = sequence.tokens[-len(sequence.logprobs) :]
            completion = build_completion(
                self._model.tokenizer, generated, sequence.logprobs, stop_state, sequence.sampling
            )
        ids = sequence.request_id, sequence.sample_index
        return RequestOutput(*ids, tokens, self.policy_version, completion)


def create_engine(model: Model, sequence_count: int) -> InferenceEngine:
    """Return an engine whose largest batch just holds `sequence_count` concurrent sequences."""
    if model.is_training and not model.step_limits:
        # A judge's request count changes from step to step, and each batch size is a program.
        return InferenceEngine(model)
    with jax.set_mesh(model.rollout_mesh):
        per_replica = math.ceil(sequence_count / shards("rows"))
    return InferenceEngine(model, get_default_config(model).limit_slots(per_replica))
