"""What one device holds and does while the engine generates a step's responses."""

import dataclasses
import functools
import math

import numpy as np

from reasonjax.batch import power_of_two
from reasonjax.bench.costs import Cost, count_layer_values
from reasonjax.bench.counts import BFLOAT16, FLOAT32, Counts, held_bytes
from reasonjax.bench.hardware import USABLE, Pod
from reasonjax.bench.lengths import get_response_lengths
from reasonjax.bench.roofline import Phase, Traffic, gather, phase, reduce
from reasonjax.bench.scheduling import (
    ScheduleSimulator,
    ScheduleTotals,
    count_min_pages,
    count_shared_tokens,
)
from reasonjax.bench.shapes import parts
from reasonjax.bench.workload import Workload
from reasonjax.sampler.config import (
    ACCELERATOR_POOL_FRACTION,
    EngineConfig,
    choose_engine_config,
    estimate_pool_tokens,
    get_token_bytes,
)
from reasonjax.sharding.layout import Layout

_MAX_SIMULATED_SEQUENCES = 4096  # the totals of a longer queue are extrapolated


class RolloutModel:
    """One replica of a rollout layout: the one that has the step's longest response."""

    def __init__(self, counts: Counts, work: Workload, layout: Layout, pod: Pod) -> None:
        self.layout, self._counts, self._work, self._pod = layout, counts, work, pod
        self.weight_bytes = held_bytes(counts.declared, layout, BFLOAT16)
        self.gathers_weights = parts(layout, "embed") > 1
        self._sequence_count = math.ceil(work.samples / parts(layout, "rows"))
        config = choose_engine_config(counts.spec, "tpu").limit_slots(self._sequence_count)
        self._config = config
        self._token_bytes = get_token_bytes(counts.spec, BFLOAT16, layout.tensor)
        self._concurrency = min(self._sequence_count, config.slot_count)
        self._min_page_count = count_min_pages(config, work.prompt_tokens + work.max_tokens)
        self._costs: dict[int, Cost] = {}
        # A pool in which no sequence ever waits for a page.
        self._ample_page_count = (self._concurrency + 1) * (self._min_page_count + 1)

    @functools.cached_property
    def min_seconds(self) -> float:
        """The time with unlimited memory, which bounds the time with any pool."""
        return sum(one.seconds for one in self._estimate_with_pool(self._ample_page_count).phases)

    def estimate_cost(self, state_bytes: int) -> Cost:
        """Return the cost on a device that also holds `state_bytes` of training state."""
        chip, page_bytes = self._pod.chip, self._token_bytes * self._config.page_size
        free_bytes = USABLE * chip.memory / chip.devices - state_bytes - self.weight_bytes
        max_page_count = int(ACCELERATOR_POOL_FRACTION * free_bytes) // page_bytes
        page_count = max(max_page_count, self._min_page_count)
        if page_count not in self._costs:
            self._costs[page_count] = self._estimate_with_pool(page_count)
        return self._costs[page_count]._replace(is_feasible=max_page_count == page_count)

    def _estimate_with_pool(self, max_page_count: int) -> Cost:
        counts, config, work, layout = self._counts, self._config, self._work, self.layout
        totals, peak_tokens = _simulate(
            work, config, self._sequence_count, min(max_page_count, self._ample_page_count)
        )
        initial = estimate_pool_tokens(self._concurrency, work.max_tokens, self._token_bytes)
        pool_tokens = min(
            max(initial, power_of_two(peak_tokens)), max_page_count * config.page_size
        )
        prefill = BFLOAT16 * config.prefill_chunk_sizes[-1] * count_layer_values(counts, layout)
        logits = 2 * FLOAT32 * config.slot_count * counts.spec.vocab_size  # and their exponentials
        gathered = (2 * counts.matrices // counts.spec.layers + 2 * counts.table) // layout.tensor
        memory = {
            "rollout_weights": self.weight_bytes,
            "kv_cache": self._token_bytes * pool_tokens,
            "rollout_scratch": max(prefill, logits)
            + (BFLOAT16 * gathered if self.gathers_weights else 0),
        }
        token_count = _count_decode_tokens(work, self._sequence_count)[0]
        engine = {
            "sequences": self._sequence_count,
            "slots": config.slot_count,
            "pool_tokens": pool_tokens,
            "mean_batch_size": token_count / totals.decode_steps,
            "decode_steps": totals.decode_steps,
            "prefill_tokens": totals.prefill_tokens,
            "preemptions": totals.preemptions,
        }
        return Cost(memory, [self._estimate_prefill(totals), self._estimate_decode(totals)], engine)

    def _estimate_prefill(self, totals: ScheduleTotals) -> Phase:
        counts, tensor, calls = self._counts, self.layout.tensor, totals.prefill_calls
        depth = totals.prefill_keys / max(totals.prefill_tokens, 1)
        flops = 2 * totals.prefill_slots * counts.matrices
        flops += totals.prefill_tokens * counts.attention_flops(depth)
        keys = totals.prefill_keys / self._config.prefill_tile_size + totals.prefill_tokens
        return phase(
            self._pod,
            "prefill",
            flops / tensor,
            calls * BFLOAT16 * counts.matrices / tensor + keys * self._token_bytes,
            *self._estimate_traffic(calls, totals.prefill_slots, counts.matrices + counts.table),
        )

    def _estimate_decode(self, totals: ScheduleTotals) -> Phase:
        """Each step reads the weights and the live pages, and a shared page once for each tile."""
        counts, layout, steps = self._counts, self.layout, totals.decode_steps
        token_count, key_count = _count_decode_tokens(self._work, self._sequence_count)
        shared = count_shared_tokens(self._config, self._work.prompt_tokens)
        read_count = key_count + (totals.prompt_reads - token_count) * shared
        read_count += token_count * (self._config.page_size - 1) / 2  # the last page's empty part
        read_count = token_count * counts.count_visible_keys(read_count / token_count)
        weights = counts.matrices + counts.table
        flops = 2 * totals.decode_slots * weights
        flops += token_count * counts.attention_flops(key_count / token_count)
        logits = FLOAT32 * totals.decode_slots * counts.spec.vocab_size
        return phase(
            self._pod,
            "decode",
            flops / layout.tensor,
            BFLOAT16 * (steps * weights + read_count * counts.keys_values) / layout.tensor,
            *self._estimate_traffic(steps, totals.decode_slots, weights + counts.table),
            gather(self._pod, "all-gather logits", logits, layout.tensor, steps),
        )

    def _estimate_traffic(self, passes: float, tokens: float, weights: int) -> list[Traffic]:
        """For forward passes that each use `weights` parameters, over `tokens` tokens in all."""
        spec, layout, pod = self._counts.spec, self.layout, self._pod
        calls, gathered = passes * spec.layers, passes * BFLOAT16 * weights / layout.tensor
        residuals = 2 * spec.layers * BFLOAT16 * tokens * spec.width
        return [
            gather(pod, "all-gather weights", gathered, parts(layout, "embed"), calls),
            reduce(pod, "all-reduce activations", residuals, layout.tensor, 2 * calls),
        ]


@functools.lru_cache(maxsize=256)
def _count_decode_tokens(work: Workload, sequence_count: int) -> tuple[float, float]:
    """Return the tokens that a replica generates, and the keys that they attend to."""
    lengths = get_response_lengths(work, min(sequence_count, _MAX_SIMULATED_SEQUENCES))
    key_counts = lengths * (work.prompt_tokens + (lengths - 1) / 2)
    return sequence_count * float(np.mean(lengths)), sequence_count * float(np.mean(key_counts))


@functools.lru_cache(maxsize=4096)
def _simulate(
    work: Workload, config: EngineConfig, sequence_count: int, page_count: int
) -> tuple[ScheduleTotals, int]:
    """Return a replica's totals, and the most tokens that its pool holds."""
    lengths = get_response_lengths(work, min(sequence_count, _MAX_SIMULATED_SEQUENCES)).tolist()
    simulator = ScheduleSimulator(config, page_count, work.prompt_tokens, work.group, lengths)
    scale = sequence_count / len(lengths)
    totals = ScheduleTotals(*(scale * total for total in dataclasses.astuple(simulator.run())))
    return totals, simulator.peak_tokens
