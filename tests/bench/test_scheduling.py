"""The plan's model of continuous batching, against the engine's own scheduler."""

import math

import pytest

from reasonjax.bench.lengths import sample_lengths
from reasonjax.bench.scheduling import ScheduleSimulator
from reasonjax.sampler.config import REFILL_FRACTION, EngineConfig
from reasonjax.sampler.scheduler import Scheduler
from reasonjax.sampler.sequence import SequenceState
from reasonjax.sampler.stats import EngineStats

CONFIG = EngineConfig(decode_batch_sizes=(8, 16, 32))
PROMPT_LENGTH, GROUP_SIZE = 300, 8


def run_scheduler(lengths, page_count):
    """Drive `Scheduler` as the engine does, with a different token for each sequence."""
    scheduler, stats = Scheduler(CONFIG, 1, page_count), EngineStats()
    scheduler.waiting.extend(
        SequenceState([index // GROUP_SIZE] * PROMPT_LENGTH, length, request_id=index)
        for index, length in enumerate(lengths)
    )
    while scheduler.sequence_count:
        step_stats = EngineStats()
        scheduler.schedule(CONFIG.steps_per_dispatch, step_stats)
        stats.add(step_stats)
        if scheduler.waiting and scheduler.is_prefill_full(step_stats):
            continue
        running = list(scheduler.running[0])
        batch_size = CONFIG.get_batch_size(len(running))
        min_live_count = 1 + max(size for size in (0, 8, 16) if size < batch_size)
        if scheduler.waiting:
            min_live_count = math.ceil(REFILL_FRACTION * len(running))
        remaining = sorted(sequence.remaining_tokens for sequence in running)
        step_count = min(CONFIG.steps_per_dispatch, remaining[-min_live_count])
        stats.decode_steps += step_count
        stats.decode_slots += step_count * batch_size
        for sequence in running:
            token_count = min(step_count, sequence.remaining_tokens)
            sequence.tokens += [sequence.request_id] * token_count
            sequence.logprobs += [0.0] * token_count
            if not sequence.remaining_tokens:
                scheduler.release(sequence)
    return stats


def simulate(lengths, page_count):
    return ScheduleSimulator(CONFIG, page_count, PROMPT_LENGTH, GROUP_SIZE, lengths).run()


def test_uniform_lengths_in_an_ample_pool_match_exactly():
    lengths = [200] * 72
    totals, stats = simulate(lengths, 1000), run_scheduler(lengths, 1000)
    assert totals.decode_steps == stats.decode_steps == 3 * 200
    assert totals.decode_slots == stats.decode_slots == 72 * 200
    assert totals.prefill_tokens == stats.prefill_tokens == 9 * 299
    assert (totals.prompt_reads, totals.preemptions) == (9 * 200, 0)


@pytest.mark.parametrize("mean", [1000, 4000])
@pytest.mark.parametrize("page_count", [100, 300, 2000])
def test_counts_are_close_to_the_schedulers(mean, page_count):
    lengths = sample_lengths(96, mean, 4000).tolist()
    totals, stats = simulate(lengths, page_count), run_scheduler(lengths, page_count)
    assert totals.decode_steps == pytest.approx(stats.decode_steps, rel=0.05)
    assert totals.decode_slots == pytest.approx(stats.decode_slots, rel=0.05)
    assert totals.prefill_tokens == pytest.approx(stats.prefill_tokens, rel=0.25)
    assert totals.preemptions == pytest.approx(stats.preemptions, rel=0.2)
