"""Rank a model's layouts on a pod by estimated memory and step time. No device is touched."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from reasonjax.bench.costs import reshard_cost, state_bytes, update_cost
from reasonjax.bench.counts import BFLOAT16, Counts, held_bytes, model_flops
from reasonjax.bench.hardware import USABLE, Pod
from reasonjax.bench.rollout_costs import RolloutModel
from reasonjax.bench.roofline import Phase
from reasonjax.bench.workload import Workload
from reasonjax.nn.fit import valid_layouts
from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.layout import Layout


@dataclass(frozen=True)
class Estimate:
    """One step under a pair of layouts. Every figure is calculated, and none is measured."""

    layout: Layout
    rollout_layout: Layout | None
    fits: bool
    bytes_per_chip: int  # the state, and the most that resharding, rollout or update adds
    update_bytes_per_chip: int
    bytes_by_kind: dict[str, int]
    step_seconds: float
    phases: list[Phase]
    tokens_per_second: float  # of answers
    mfu: float
    flags: str  # for `reasonjax train`
    engine: dict[str, float] | None  # one replica's counts in the rollout

    @property
    def slowest(self) -> Phase:
        return max(self.phases, key=lambda phase: phase.seconds)

    def record(self) -> dict[str, Any]:
        """The estimate as plain JSON."""
        phases = {
            phase.name: {
                "seconds": phase.seconds,
                "bound": phase.bound,
                "seconds_by_resource": phase.seconds_by_resource,
                "traffic": [one._asdict() for one in phase.traffic],
            }
            for phase in self.phases
        }
        return vars(self) | {
            "layout": str(self.layout),
            "rollout_layout": self.rollout_layout and str(self.rollout_layout),
            "phases": phases,
            "bound": f"{self.slowest.name}: {self.slowest.bound}",
            "figures": "estimated",
        }


def plan(
    spec: ModelSpec, pod: Pod, work: Workload, rollout_layout: Layout | None = None
) -> list[Estimate]:
    """Every valid training layout, each with its best rollout layout, best first.

    Layouts that fit are ranked by time, and the rest by memory.
    """
    work.require_context(spec.context)
    counts = Counts(spec, work.lora_rank)
    layouts = [
        dataclasses.replace(layout, data=layout.data * pod.slices)
        for layout in valid_layouts(spec, pod.devices // pod.slices)
    ]
    candidates = ([rollout_layout] if rollout_layout else layouts) if work.rollout else []
    rollouts = [RolloutModel(counts, work, candidate, pod) for candidate in candidates]
    ranked = (_best_pair(counts, work, pod, layout, rollouts) for layout in layouts)
    return sorted(ranked, key=_rank)


def _best_pair(
    counts: Counts,
    work: Workload,
    pod: Pod,
    layout: Layout,
    rollouts: list[RolloutModel],
) -> Estimate:
    state, update = state_bytes(counts, work, layout), update_cost(counts, work, layout, pod)
    if work.verifier:  # weights, two moments and gradients, while it is retrained
        state |= {"verifier": 4 * held_bytes(counts.declared, layout)}
    flops, flags, per_chip = model_flops(counts, work), work.train_flags(), pod.chip.devices
    copy = held_bytes(counts.declared, layout, BFLOAT16)
    state_size, limit = sum(state.values()), USABLE * pod.chip.memory

    def estimate(rollout: RolloutModel | None) -> Estimate:
        costs, layout_flags, sampling = [update], f"--layout {layout}", None
        if rollout:
            sampling = rollout.layout
            reshard = reshard_cost(counts, copy, rollout.weight_bytes, sampling != layout, pod)
            costs = [reshard, rollout.estimate_cost(state_size), update]
            layout_flags += f" --rollout-layout {sampling}"
        peaks = [per_chip * sum((state | cost.memory).values()) for cost in costs]
        kinds = state | {kind: size for cost in costs[::-1] for kind, size in cost.memory.items()}
        phases = [phase for cost in costs for phase in cost.phases]
        seconds = sum(phase.seconds for phase in phases)
        return Estimate(
            layout=layout,
            rollout_layout=sampling,
            fits=max(peaks) <= limit and all(cost.is_feasible for cost in costs),
            bytes_per_chip=max(peaks),
            update_bytes_per_chip=peaks[-1],
            bytes_by_kind={kind: per_chip * size for kind, size in kinds.items()},
            step_seconds=seconds,
            phases=phases,
            tokens_per_second=work.answer_tokens / seconds,
            mfu=flops / seconds / pod.peak_flops,
            flags=f"{layout_flags} {flags}",
            engine=costs[1].engine if rollout else None,
        )

    if not rollouts:
        return estimate(None)
    update_seconds = sum(phase.seconds for phase in update.phases)
    max_bytes = max(limit, per_chip * (state_size + sum(update.memory.values())))
    feasible = [one for one in rollouts if per_chip * (state_size + one.weight_bytes) <= max_bytes]
    best: Estimate | None = None
    # Gathering weights at every decode step is a last resort: its overlap is the least certain.
    for gathers_weights in (False, True):
        candidates = [one for one in feasible if one.gathers_weights == gathers_weights]
        for rollout in sorted(candidates, key=lambda candidate: candidate.min_seconds):
            if best and best.fits and update_seconds + rollout.min_seconds > best.step_seconds:
                break
            candidate = estimate(rollout)
            if limit < candidate.bytes_per_chip <= max_bytes:  # the update itself does not fit
                return candidate
            best = min(best or candidate, candidate, key=_rank)
        if best and best.fits:
            break
    return best or estimate(min(rollouts, key=lambda rollout: rollout.weight_bytes))


def _rank(estimate: Estimate) -> tuple[float, ...]:
    """Of equally fast layouts, the one with the least traffic to hide is the safest."""
    if not estimate.fits:
        return 1, estimate.bytes_per_chip, estimate.step_seconds
    network = sum(phase.seconds_by_resource["network"] for phase in estimate.phases)
    return 0, estimate.step_seconds, network, estimate.bytes_per_chip
