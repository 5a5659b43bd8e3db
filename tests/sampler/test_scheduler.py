"""The scheduler and block manager, against a simulated pool that records what each slot holds."""

from collections import Counter, deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from reasonjax.sampler import inputs
from reasonjax.sampler.config import EngineConfig
from reasonjax.sampler.scheduler import Scheduler
from reasonjax.sampler.sequence import SequenceState
from reasonjax.sampler.stats import EngineStats


class Simulation:
    """A slot holds the whole prefix that its key was computed from, so any stale read shows."""

    def __init__(self, config, replica_count, page_count, seed=0):
        self.config, self.page_count, self.stats = config, page_count, EngineStats()
        self.scheduler = Scheduler(config, replica_count, page_count)
        self.pools = [{} for _ in range(replica_count)]
        self.random, self.finished = np.random.default_rng(seed), []

    def get_slot(self, sequence, position):
        page, offset = divmod(position, self.config.page_size)
        assert sequence.pages[page] < self.page_count
        return sequence.pages[page], offset

    def compute_token(self, sequence, position):
        pool = self.pools[sequence.replica]
        pool[self.get_slot(sequence, position)] = sequence.tokens[: position + 1]
        for earlier in range(position):
            assert pool[self.get_slot(sequence, earlier)] == sequence.tokens[: earlier + 1]

    def copy_pages(self, pool, copies):
        assert not {copy.source for copy in copies} & {copy.destination for copy in copies}
        for source, destination in copies:
            for offset in range(self.config.page_size):
                pool[destination, offset] = pool.get((source, offset))

    def run_step(self):
        scheduler, config = self.scheduler, self.config
        step_stats = EngineStats()
        schedules = scheduler.schedule(config.steps_per_dispatch, step_stats)
        self.stats.add(step_stats)
        self.check_reference_counts()
        for pool, schedule, running in zip(self.pools, schedules, scheduler.running, strict=True):
            assert len(running) <= config.slot_count
            self.copy_pages(pool, schedule.copies_before_prefill)
            for sequence, start, end in schedule.prefills:
                for position in range(start, end):
                    self.compute_token(sequence, position)
            self.copy_pages(pool, schedule.copies_after_prefill)
            # These raise if the reads exceed their fixed capacity.
            chunk = inputs.take_chunk(deque(schedule.prefills), 16)
            inputs.build_prefill_batch(chunk, 16, self.page_count, config)
            batch = sorted(running, key=lambda sequence: sequence.pages)
            inputs.build_decode_batch(batch, config.slot_count, self.page_count, config)
            for sequence in batch:
                self.decode(sequence)

    def decode(self, sequence):
        references = self.scheduler.managers[sequence.replica].reference_counts
        for _ in range(min(self.config.steps_per_dispatch, sequence.remaining_tokens)):
            assert references[self.get_slot(sequence, sequence.prefill_length)[0]] == 1
            self.compute_token(sequence, sequence.prefill_length)
            sequence.tokens.append(int(self.random.integers(2)))
            sequence.logprobs.append(0.0)
        if not sequence.remaining_tokens:
            self.scheduler.release(sequence)
            self.finished.append(sequence)

    def check_reference_counts(self):
        for manager, running in zip(self.scheduler.managers, self.scheduler.running, strict=True):
            expected = Counter(page for sequence in running for page in sequence.pages)
            assert +Counter(dict(enumerate(manager.reference_counts))) == expected
            assert min(manager.reference_counts, default=0) >= 0
            assert manager.available_page_count == self.page_count - len(expected)

    def add(self, tokens, max_tokens, count=1):
        sequences = [SequenceState(list(tokens), max_tokens) for _ in range(count)]
        self.scheduler.waiting.extend(sequences)
        return sequences

    def run_to_end(self):
        while self.scheduler.sequence_count:
            self.run_step()
        return self.stats


def make_config(page_size=4, slots=4, steps=3):
    return EngineConfig(
        page_size,
        (slots,),
        decode_tile_size=2,
        prefill_tile_size=4,
        separate_private_reads=True,
        steps_per_dispatch=steps,
    )


RUNS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9)), min_size=1, max_size=3)
KINDS = st.sampled_from(["new"] * 3 + ["continuation"] * 3 + ["states"] * 2 + ["clear"])
EVENTS = st.tuples(KINDS, RUNS, st.integers(1, 14), st.integers(1, 4), st.integers(0, 3))
CONFIGS = st.builds(make_config, st.sampled_from([1, 3, 8]), st.integers(1, 6), st.integers(1, 5))


@settings(max_examples=200)
@given(CONFIGS, st.integers(1, 3), st.integers(0, 40), st.lists(EVENTS, min_size=1, max_size=12))
def test_no_page_leaks_or_is_overwritten_and_no_request_starves(config, replicas, spare, events):
    max_length = 56
    simulation = Simulation(config, replicas, config.count_pages(max_length) + 1 + spare)
    scheduler, requests = simulation.scheduler, []
    for manager in scheduler.managers:
        manager.eviction_threshold = simulation.page_count // (1 + spare % 2)
    for kind, runs, max_tokens, count, step_count in events:
        tokens = [token for token, length in runs for _ in range(length)]
        if kind != "new" and simulation.finished:
            earlier = simulation.finished[-1].tokens
            tokens = (earlier + tokens[: count - 1])[: max_length - max_tokens]
        if kind == "clear":
            scheduler.clear_cache()
            simulation.pools = [{} for _ in simulation.pools]
        elif kind == "states":
            positions = tuple(range(max_tokens % len(tokens), len(tokens)))
            requests.append(SequenceState(tokens, state_positions=positions))
            scheduler.waiting.append(requests[-1])
        else:
            requests += simulation.add(tokens, max_tokens, count)
        for _ in range(step_count):
            simulation.run_step()

    # However many later requests keep arriving, the oldest one advances at every step.
    for _ in range(sum(request.max_tokens + 1 for request in requests)):
        if set(requests) <= set(simulation.finished):
            break
        simulation.add([1, 0, 1], 9)
        simulation.run_step()
    assert set(requests) <= set(simulation.finished)
    simulation.run_to_end()
    simulation.check_reference_counts()


def test_a_group_prefills_its_prompt_once_and_shares_its_full_pages():
    simulation = Simulation(make_config(), 1, 100)
    group = simulation.add(range(11), 20, count=4)
    simulation.run_step()
    assert (simulation.stats.prefill_tokens, simulation.stats.cached_tokens) == (10, 30)
    assert len({tuple(sequence.pages[:2]) for sequence in group}) == 1
    assert len({sequence.pages[2] for sequence in group}) == 4


def test_groups_with_a_common_prefix_spread_evenly_and_stay_together():
    simulation = Simulation(make_config(slots=16), 4, 100)
    groups = [simulation.add([*range(9), index, index], 9, count=3) for index in range(8)]
    simulation.run_step()
    assert list(map(len, simulation.scheduler.running)) == [6] * 4
    assert all(len({sequence.replica for sequence in group}) == 1 for group in groups)


def test_the_newest_sequence_is_preempted_when_pages_run_out():
    simulation = Simulation(make_config(), 1, 12)
    sequences = [simulation.add([index, index], 30)[0] for index in range(4)]
    assert simulation.run_to_end().preemptions > 0
    assert simulation.finished == sequences
