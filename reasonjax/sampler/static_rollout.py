"""A whole rollout inside a larger program: the engine's programs, with pages assigned in advance.

Every sample has a slot and pages for its longest response, so no scheduler is needed.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from reasonjax.batch import Array
from reasonjax.nn.params import Params
from reasonjax.sampler import inputs, programs
from reasonjax.sampler.config import EngineConfig, choose_engine_config
from reasonjax.sampler.sequence import PageCopy, PrefillSpan, RequestSeed, SequenceState
from reasonjax.sampler.stops import STOPPED
from reasonjax.sampler.types import Sampling
from reasonjax.sampler.weights import unstack_layers


class RolloutPlan(NamedTuple):
    """Arrays start with an axis of replicas."""

    prefill: inputs.PrefillBatch
    copies: Array  # of each prompt's last page, for each of its samples
    decode: inputs.DecodeBatch


class SampleBatch(NamedTuple):
    """Arrays start with `[prompts, group]`."""

    stop_states: jax.Array
    lengths: jax.Array
    tokens: jax.Array  # [..., max_tokens]
    logprobs: jax.Array  # [..., max_tokens]

    @property
    def ended(self) -> jax.Array:
        """By an end token or a stop string."""
        return self.stop_states >= STOPPED


@dataclasses.dataclass(frozen=True)
class StaticRollout:
    """The shapes of one replica's share, which a plan and its program must agree on."""

    config: EngineConfig
    prompt_count: int
    max_prompt_length: int
    group_size: int
    sampling: Sampling

    @classmethod
    def create(
        cls, params: Params, prompt_shape: tuple[int, int], group_size: int, sampling: Sampling
    ) -> "StaticRollout":
        config = choose_engine_config(params.spec, jax.default_backend(), params.compute.kernels)
        config = dataclasses.replace(config, steps_per_dispatch=sampling.max_tokens)
        return cls(config, *prompt_shape, group_size, sampling)

    @property
    def _pages_per_prompt(self) -> int:
        return self.config.count_pages(self.max_prompt_length)

    @property
    def _pages_per_sample(self) -> int:
        return self.config.count_pages(self.sampling.max_tokens - 1) + 1

    @property
    def _page_count(self) -> int:
        return self.prompt_count * (
            self._pages_per_prompt + self.group_size * self._pages_per_sample
        )

    def build_plan(self, prompts: Sequence[list[int]], seed: RequestSeed) -> RolloutPlan:
        """Return the inputs for all replicas' prompts. Sample i uses stream i."""
        plans = [
            self._build_replica_plan(
                share, seed._replace(stream=index * len(share) * self.group_size)
            )
            for index, share in enumerate(itertools.batched(prompts, self.prompt_count))
        ]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *plans)

    def run(self, params: Params, plan: RolloutPlan, stop_table: jax.Array) -> SampleBatch:
        """Sample from `params`, which have no adapter. It can be traced."""
        params, max_tokens = (
            unstack_layers(params, dict(params.weights["layers"])),
            self.sampling.max_tokens,
        )
        pages = programs.resize_layer_pages(
            params, None, page_count=self._page_count, page_size=self.config.page_size
        )
        pool, _ = programs.prefill(params, [pages] * params.spec.layers, plan.prefill)
        pool, limits = (
            programs.copy_pool_pages(pool, plan.copies),
            programs.DecodeLimits(max_tokens, 1),
        )
        _, state = programs.decode(
            params, pool, plan.decode, stop_table, limits, step_capacity=max_tokens
        )
        samples = SampleBatch(state.stop_states, state.lengths, state.tokens, state.logprobs)
        return jax.tree.map(
            lambda array: array.reshape(-1, self.group_size, *array.shape[2:]), samples
        )

    def _build_replica_plan(self, prompts: Sequence[list[int]], seed: RequestSeed) -> RolloutPlan:
        config, sampling, free_pages = self.config, self.sampling, itertools.count()
        spans, copies, samples = [], [], list[SequenceState]()
        for prompt in prompts:
            prompt_pages = list(itertools.islice(free_pages, self._pages_per_prompt))
            shared_count = (len(prompt) - 1) // config.page_size
            if len(prompt) > 1:
                spans.append(
                    PrefillSpan(SequenceState(prompt, pages=prompt_pages), 0, len(prompt) - 1)
                )
            page_count = config.count_pages(len(prompt) - 1 + sampling.max_tokens)
            for _ in range(self.group_size):
                private_pages = list(itertools.islice(free_pages, page_count - shared_count))
                copies.append(PageCopy(prompt_pages[shared_count], private_pages[0]))
                sample_seed = seed._replace(stream=seed.stream + len(samples))
                pages = prompt_pages[:shared_count] + private_pages
                samples.append(
                    SequenceState(prompt, sampling.max_tokens, sampling, sample_seed, pages=pages)
                )
        chunk_size = self.prompt_count * self.max_prompt_length
        return RolloutPlan(
            inputs.build_prefill_batch(spans, chunk_size, self._page_count, config),
            inputs.build_copy_batch(copies, len(copies)),
            inputs.build_decode_batch(samples, len(samples), self._page_count, config),
        )
