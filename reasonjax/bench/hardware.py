"""TPU generations, the names of their slices, and how fast a slice moves bytes."""

import math
import re
from dataclasses import dataclass

from reasonjax.errors import UserError

GIB = 2**30
USABLE = 0.9  # of a chip's memory; the rest is left for the runtime, programs and fragmentation
HOP_SECONDS = 1e-6  # assumed for every link between neighbouring chips
DCN_BANDWIDTH = 25e9 / 4  # between slices: a host's link, shared by its four chips


@dataclass(frozen=True)
class Chip:
    """Published peaks of one chip. Bandwidths are in bytes a second."""

    kinds: tuple[str, ...]  # what JAX calls it
    memory: int
    memory_bandwidth: float
    flops: float  # bf16 operations a second
    link_bandwidth: float  # along one axis of the torus, both ways
    torus_axes: int
    most: int  # chips in the largest slice
    counted: int = 1  # the N of a slice's name counts this many for each chip
    devices: int = 1  # that JAX sees in each chip


CHIPS = {
    "v4": Chip(("TPU v4",), 32 * GIB, 1200e9, 275e12, 90e9, 3, 4096, counted=2),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 16 * GIB, 820e9, 197e12, 90e9, 2, 256),
    "v5p": Chip(("TPU v5", "TPU v5p"), 95 * GIB, 2765e9, 459e12, 180e9, 3, 8960, counted=2),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 32 * GIB, 1638e9, 918e12, 180e9, 2, 256),
    "tpu7x": Chip(("TPU7x",), 192 * GIB, 7380e9, 2307e12, 200e9, 3, 9216, counted=2, devices=2),
}
_ALIASES = {"v5litepod": "v5e", "7x": "tpu7x"}
_MOST_SLICES = 1024


@dataclass(frozen=True)
class Pod:
    """`slices` slices of `chips` chips each."""

    chip: Chip
    chips: int
    slices: int = 1

    @property
    def devices(self) -> int:
        return self.slices * self.chips * self.chip.devices

    @property
    def peak_flops(self) -> float:
        return self.slices * self.chips * self.chip.flops

    def gather_seconds(self, size: float, devices: int) -> float:
        """How long `devices` neighbours in a slice take to receive `size` bytes each.

        They use as many axes of the torus as they fill. An axis is a ring if they fill it and
        the slice has wraparound links; a line has half the bandwidth and twice the hops.
        """
        chip = self.chip
        side = self.chips ** (1 / chip.torus_axes)
        chips = math.ceil(devices / chip.devices)
        filled = sum(chips >= round(side**axes) for axes in range(1, chip.torus_axes + 1))
        # Flat tori close at 16 x 16, and the others in whole cubes of 4 x 4 x 4.
        wraps = self.chips % (256 if chip.torus_axes == 2 else 64) == 0
        axes, directions = max(filled, 1), 2 if wraps and filled else 1
        bandwidth = axes * directions * chip.link_bandwidth / 2 / chip.devices
        hops = axes * (chips ** (1 / axes) - 1) / directions
        return max(size / bandwidth, hops * HOP_SECONDS)


def parse_pod(name: str, slices: int = 1) -> Pod:
    """Read a Cloud TPU type such as `v6e-256` (256 chips) or `v5p-256` (128 chips)."""
    match = re.fullmatch(r"(\w+)-([1-9][0-9]{0,8})", name.lower())
    generation = _ALIASES.get(match[1], match[1]) if match else None
    if not match or generation not in CHIPS:
        types = ", ".join(f"{known}-N" for known in CHIPS)
        raise UserError(f"Unknown TPU type {name!r}. Give one of {types}, such as v6e-256.")
    if not 1 <= slices <= _MOST_SLICES:
        raise UserError(f"--slices is {slices}; it must be from 1 to {_MOST_SLICES}.")
    chip = CHIPS[generation]
    chips, spare = divmod(int(match[2]), chip.counted)
    if spare:
        raise UserError(f"{name}: N counts cores on {generation}, two to a chip. Make it even.")
    if chips > chip.most:
        largest = f"{generation}-{chip.most * chip.counted}"
        raise UserError(f"{name}: the largest slice is {largest}. Join several with --slices.")
    return Pod(chip, chips, slices)


def pod_of(device_kind: str, devices: int, slices: int) -> Pod | None:
    """The pod that JAX's devices make up, if their peaks are known."""
    for chip in CHIPS.values():
        if device_kind in chip.kinds:
            return Pod(chip, devices // slices // chip.devices, slices)
    return None
