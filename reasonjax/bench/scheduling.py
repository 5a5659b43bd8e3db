"""A fast model of the engine's scheduler on one replica, for `reasonjax plan`.

It jumps from one event to the next, an event being a finished sequence or a full pool. Memory is
counted in tokens, with an average overhead for page rounding, and a free slot is refilled at once.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from reasonjax.sampler.config import EngineConfig


@dataclass
class ScheduleTotals:
    decode_steps: float = 0
    decode_slots: float = 0  # rows of the batches, padding included
    prompt_reads: float = 0  # of a prompt's shared pages: one for each tile at each step
    prefill_calls: float = 0
    prefill_slots: float = 0  # tokens of the chunks, padding included
    prefill_tokens: float = 0  # recomputation included
    prefill_keys: float = 0  # the keys that those tokens attend to
    preemptions: float = 0


def count_shared_tokens(config: EngineConfig, prompt_length: int) -> int:
    """Return the tokens in a prompt's full pages. Each sample copies the rest."""
    return (prompt_length - 1) // config.page_size * config.page_size


def count_min_pages(config: EngineConfig, sequence_length: int) -> int:
    """Return the smallest pool in which the engine accepts a request of `sequence_length`."""
    return config.count_pages(sequence_length) + 1


class ScheduleSimulator:
    """Sequence i has `lengths[i]` tokens to generate, and the prompt of group `i // group_size`."""

    def __init__(
        self,
        config: EngineConfig,
        page_count: int,
        prompt_length: int,
        group_size: int,
        lengths: Sequence[int],
    ) -> None:
        self.totals, self.peak_tokens = ScheduleTotals(), 0
        self._config, self._group_size, self._lengths = config, group_size, lengths
        self._prefill_length = prompt_length - 1
        self._shared_size = count_shared_tokens(config, prompt_length)
        rounding = (config.page_size + config.steps_per_dispatch) // 2
        self._base_size = self._prefill_length - self._shared_size + rounding
        self._capacity = self._free_tokens = page_count * config.page_size
        self._waiting = deque((index, 0) for index in range(len(lengths)))  # with tokens generated
        self._start_steps: dict[int, int] = {}  # of running sequences, oldest first
        self._end_steps: list[tuple[int, int]] = []  # a heap; preemption leaves stale entries
        self._member_counts: Counter[int] = Counter()
        self._step = self._tile_count = 0
        self._cached_tokens = 0  # of the last preempted sequence, which is evicted first

    def run(self) -> ScheduleTotals:
        while self._waiting or self._start_steps:
            self._admit_waiting()
            self._decode()
        return self.totals

    def _admit_waiting(self) -> None:
        config, token_count = self._config, 0
        while self._waiting and len(self._start_steps) < config.slot_count:
            index, generated = self._waiting[0]
            has_prompt = self._member_counts[index // self._group_size] > 0
            required = self._base_size + generated + (0 if has_prompt else self._shared_size)
            reserve = (1 + len(self._start_steps)) * config.page_size
            if self._start_steps and required + reserve > self._free_tokens:
                break
            self._waiting.popleft()
            end = self._prefill_length + generated
            if generated:
                start = min(has_prompt * self._shared_size + self._cached_tokens, end)
            else:
                start = end if index % self._group_size else 0
            token_count, self._cached_tokens = token_count + end - start, 0
            self.totals.prefill_keys += (end - start) * (start + end) / 2
            self._start_steps[index] = self._step - generated
            heapq.heappush(self._end_steps, (self._get_end_step(index), index))
            self._free_tokens -= required
            self._change_member_count(index, 1)
        self.totals.prefill_tokens += token_count
        while token_count > 0:
            size = config.get_chunk_size(token_count)
            call_count = max(token_count // size, 1)
            self.totals.prefill_calls += call_count
            self.totals.prefill_slots += call_count * size
            token_count -= call_count * size

    def _decode(self) -> None:
        """Advance to the next finished sequence, and preempt whenever the pool is full."""
        totals, running = self.totals, self._start_steps
        while True:
            end_step, index = self._end_steps[0]
            if index not in running or end_step != self._get_end_step(index):
                heapq.heappop(self._end_steps)
            elif end_step == self._step:
                break
            elif self._free_tokens < len(running) and len(running) > 1:
                newest, free_tokens = next(reversed(running)), self._free_tokens
                self._waiting.appendleft((newest, self._release(newest)))
                self._cached_tokens = self._free_tokens - free_tokens
                totals.preemptions += 1
            else:
                limit = self._free_tokens // len(running) if len(running) > 1 else math.inf
                step_count = int(min(end_step - self._step, limit))
                self._step += step_count
                self._free_tokens -= step_count * len(running)
                self._cached_tokens = max(self._cached_tokens - step_count * len(running), 0)
                self.peak_tokens = max(self.peak_tokens, self._capacity - self._free_tokens)
                totals.decode_steps += step_count
                totals.decode_slots += step_count * self._config.get_batch_size(len(running))
                totals.prompt_reads += step_count * self._tile_count
        while self._end_steps and self._end_steps[0][0] == self._step:
            _, index = heapq.heappop(self._end_steps)
            if index in running and self._get_end_step(index) == self._step:
                self._release(index)

    def _get_end_step(self, index: int) -> int:
        return self._start_steps[index] + self._lengths[index]

    def _release(self, index: int) -> int:
        """Free a running sequence's memory, and return how many tokens it has generated."""
        generated = self._step - self._start_steps.pop(index)
        is_last_member = self._change_member_count(index, -1) == 0
        self._free_tokens += self._base_size + generated + is_last_member * self._shared_size
        return generated

    def _change_member_count(self, index: int, change: int) -> int:
        group, tile_size = index // self._group_size, self._config.decode_tile_size
        before = self._member_counts[group]
        after = self._member_counts[group] = before + change
        self._tile_count += math.ceil(after / tile_size) - math.ceil(before / tile_size)
        return after
