"""Counters of the work that inference engines do."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class EngineStats:
    """Slot counts are summed over decode steps and replicas."""

    decode_steps: int = 0
    decode_slots: int = 0  # rows of the dispatched batches, padding and finished rows included
    generated_tokens: int = 0
    saturated_slots: int = 0  # all of the engine's slots, in steps at which requests were queued
    saturated_tokens: int = 0  # the tokens generated in those steps
    prefill_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that prefix reuse spared
    preemptions: int = 0

    def add(self, other: "EngineStats") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)

    @property
    def slot_utilization(self) -> float:
        """The fraction of the computed rows that produced a token."""
        return self.generated_tokens / max(self.decode_slots, 1)

    @property
    def saturated_slot_utilization(self) -> float | None:
        """The fraction of all slots that produced a token while requests were queued."""
        return self.saturated_tokens / self.saturated_slots if self.saturated_slots else None


_collectors: dict[int, EngineStats] = {}


@contextlib.contextmanager
def collect_engine_stats() -> Iterator[EngineStats]:
    """Yield the totals of every engine that runs on this host inside the context."""
    totals = EngineStats()
    _collectors[id(totals)] = totals
    try:
        yield totals
    finally:
        del _collectors[id(totals)]


def record_engine_stats(step: EngineStats) -> None:
    for totals in _collectors.values():
        totals.add(step)
