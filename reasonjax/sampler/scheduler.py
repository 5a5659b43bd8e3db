"""Continuous batching: which sequences run, on which replica, in which pages. It uses no JAX.

Decisions depend only on the order of the calls, never on wall-clock time.
"""

from collections import deque
from dataclasses import dataclass, field

from reasonjax.sampler.block_manager import BlockManager, PrefixMatch
from reasonjax.sampler.config import EngineConfig
from reasonjax.sampler.sequence import PageCopy, PrefillSpan, SequenceState
from reasonjax.sampler.stats import EngineStats

_MIN_TOKENS_TO_COPY = 4  # fewer are cheaper to compute again
_MAX_CHUNKS_PER_STEP = 4  # then the caller regains control, for example to show progress


@dataclass
class ReplicaSchedule:
    """What a replica must do, in the order of these fields, before it decodes."""

    copies_before_prefill: list[PageCopy] = field(default_factory=list)
    prefills: list[PrefillSpan] = field(default_factory=list)
    copies_after_prefill: list[PageCopy] = field(default_factory=list)
    prefilled_pages: set[int] = field(default_factory=set)  # those that `prefills` write to


class Scheduler:
    """First come, first served. When pages run out, the newest sequence is preempted.

    A preempted sequence returns to the front of the queue, and whatever of it has been evicted by
    then is computed again. The oldest sequence of a replica always advances, so none starves.
    """

    def __init__(self, config: EngineConfig, replica_count: int, max_page_count: int) -> None:
        self._config = config
        self.waiting: deque[SequenceState] = deque()
        self.running: list[list[SequenceState]] = [[] for _ in range(replica_count)]
        self.managers = [BlockManager(config.page_size, max_page_count) for _ in self.running]

    @property
    def sequence_count(self) -> int:
        return len(self.waiting) + sum(map(len, self.running))

    def schedule(self, step_count: int, stats: EngineStats) -> list[ReplicaSchedule]:
        """Give every running sequence pages for `step_count` more tokens, and fill free slots.

        `stats` must be new for each step, since its prefill count limits the step's admissions.
        """
        for replica in range(len(self.running)):
            self._extend_running(replica, step_count, stats)
        schedules = [ReplicaSchedule() for _ in self.running]
        even_share = -(-self.sequence_count // len(self.running))
        while self.waiting and not self.is_prefill_full(stats):
            if not self._admit(self.waiting[0], even_share, step_count, schedules, stats):
                break
            self.waiting.popleft()
        for manager, schedule in zip(self.managers, schedules, strict=True):
            copies = schedule.copies_before_prefill + schedule.copies_after_prefill
            manager.release([copy.source for copy in copies])
        return schedules

    def is_prefill_full(self, stats: EngineStats) -> bool:
        """Whether a step has scheduled so much prefill that admission must resume at the next."""
        chunk_count = _MAX_CHUNKS_PER_STEP * len(self.running)
        return stats.prefill_tokens >= chunk_count * self._config.prefill_chunk_sizes[-1]

    def release(self, sequence: SequenceState) -> None:
        """Take a running sequence out of its slot. Its tokens stay in the prefix cache."""
        self.running[sequence.replica].remove(sequence)
        manager = self.managers[sequence.replica]
        manager.release_to_cache(sequence.tokens, sequence.prefill_length, sequence.pages)
        sequence.pages = []

    def clear_cache(self) -> None:
        """Forget all keys and values. Running sequences return to the front of the queue."""
        for replica, manager in enumerate(self.managers):
            while self.running[replica]:
                self._preempt_newest(replica)
            self.managers[replica] = BlockManager(manager.page_size, manager.max_page_count)

    def _count_pages(self, sequence: SequenceState, step_count: int) -> int:
        new_tokens = min(step_count, sequence.remaining_tokens)
        return self._config.count_pages(sequence.prefill_length + new_tokens)

    def _preempt_newest(self, replica: int) -> None:
        sequence = self.running[replica][-1]
        self.release(sequence)
        self.waiting.appendleft(sequence)

    def _extend_running(self, replica: int, step_count: int, stats: EngineStats) -> None:
        manager = self.managers[replica]
        for sequence in list(self.running[replica]):
            page_count = self._count_pages(sequence, step_count)
            while 0 < len(sequence.pages) < page_count:  # a preempted sequence has no pages
                if manager.available_page_count:
                    sequence.pages.append(manager.allocate())
                else:
                    self._preempt_newest(replica)
                    stats.preemptions += 1

    def _admit(
        self,
        sequence: SequenceState,
        even_share: int,
        step_count: int,
        schedules: list[ReplicaSchedule],
        stats: EngineStats,
    ) -> bool:
        """Start `sequence` if it fits: below an even share, where most of it is cached."""
        candidates = []
        for replica, running in enumerate(self.running):
            if len(running) < self._config.slot_count:
                match = self.managers[replica].find_prefix(
                    sequence.tokens, sequence.reusable_length
                )
                rank = len(running) >= even_share, -len(match.pages), -match.partial_length
                candidates.append((rank, len(running), replica, match))
        page_count = self._count_pages(sequence, step_count)
        for _, running_count, replica, match in sorted(candidates):
            manager = self.managers[replica]
            idle_count = sum(manager.reference_counts[page] == 0 for page in match.pages)
            # One page may be a copy's source, and one for each neighbor delays the next preemption.
            required = page_count - len(match.pages) + idle_count + 1 + running_count
            if required <= manager.available_page_count:
                sequence.replica = replica
                self._start(sequence, match, page_count, schedules[replica], stats)
                return True
        return False

    def _start(
        self,
        sequence: SequenceState,
        match: PrefixMatch,
        page_count: int,
        schedule: ReplicaSchedule,
        stats: EngineStats,
    ) -> None:
        manager, end = self.managers[sequence.replica], sequence.prefill_length
        shared_count, source = len(match.pages), match.partial_page
        start = shared_count * self._config.page_size
        is_complete = start + match.partial_length == end
        if not is_complete and (
            source in schedule.prefilled_pages or match.partial_length < _MIN_TOKENS_TO_COPY
        ):
            source = None
        manager.acquire(match.pages if source is None else [*match.pages, source])
        sequence.pages = match.pages + [manager.allocate() for _ in range(shared_count, page_count)]
        if source is not None:
            copies = (
                schedule.copies_after_prefill if is_complete else schedule.copies_before_prefill
            )
            copies.append(PageCopy(source, sequence.pages[shared_count]))
            start += match.partial_length
        if start < end:
            schedule.prefills.append(PrefillSpan(sequence, start, end))
            schedule.prefilled_pages.update(sequence.pages[shared_count:])
            # Later sequences of this schedule may share these pages, since prefill is in order.
            manager.index_prefix(sequence.tokens, end, sequence.pages)
        self.running[sequence.replica].append(sequence)
        stats.cached_tokens += start
        stats.prefill_tokens += end - start
