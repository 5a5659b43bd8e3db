"""Time from operations and bytes: a phase takes as long as its slowest resource."""

import math
from typing import NamedTuple

from reasonjax.bench.hardware import DCN_BANDWIDTH, Pod


class Traffic(NamedTuple):
    """One kind of collective, over a whole step."""

    name: str
    bytes_per_chip: float  # received
    seconds: float


class Phase(NamedTuple):
    name: str
    seconds_by_resource: dict[str, float]
    traffic: list[Traffic]

    @property
    def seconds(self) -> float:
        return max(self.seconds_by_resource.values())

    @property
    def bound(self) -> str:
        return max(self.seconds_by_resource, key=self.seconds_by_resource.__getitem__)


def phase(pod: Pod, name: str, flops: float, moved: float, *traffic: Traffic) -> Phase:
    """A phase in which each device does `flops` operations and moves `moved` bytes of memory."""
    chip = pod.chip
    seconds = {
        "compute": flops * chip.devices / chip.flops,
        "memory": moved * chip.devices / chip.memory_bandwidth,
        "network": math.fsum(one.seconds for one in traffic),
    }
    return Phase(name, seconds, [one for one in traffic if one.bytes_per_chip])


def gather(pod: Pod, name: str, size: float, devices: int, calls: float) -> Traffic:
    """`calls` all-gathers or reduce-scatters of `size` bytes in all, among `devices` in a slice."""
    received = size * (devices - 1) / devices
    seconds = calls * pod.gather_seconds(received / calls, devices) if received else 0.0
    return Traffic(name, received * pod.chip.devices, seconds)


def reduce(pod: Pod, name: str, size: float, devices: int, calls: float) -> Traffic:
    """All-reduces, each of which is a reduce-scatter and then an all-gather."""
    return gather(pod, name, 2 * size, devices, 2 * calls)


def reduce_across_slices(pod: Pod, name: str, size: float) -> Traffic:
    received = 2 * size * (pod.slices - 1) / pod.slices * pod.chip.devices
    return Traffic(name, received, received / DCN_BANDWIDTH)
