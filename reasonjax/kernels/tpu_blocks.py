"""Block sizes of the Pallas kernels for each TPU generation.

They are derived from published hardware figures, not from timings. A kernel is compute-bound when
it does more FLOP per byte of HBM traffic than the chip's ratio, which is 224 on v4, 240 on v5e, 187
on v5p, 561 on v6e and 312 on 7x. In bfloat16, a block of logits does
`tokens * vocab / (tokens + vocab)` FLOP per byte, and a block of attention one per query row.
"""

from typing import NamedTuple

import jax

MIB = 2**20
LANES = 128  # the minor dimension of a TPU's memory tiles
DEFAULT_VMEM_BYTES = 16 * MIB  # what every generation grants a kernel that requests no limit


class TpuBlocks(NamedTuple):
    """The defaults fit the smallest VMEM. They also apply to devices that are not in the table."""

    logits_shape: tuple[int, int] = (512, 512)  # tokens and vocabulary entries in a block
    logits_chunk: int = 2048  # vocabulary entries in an iteration of the backward pass
    attention_rows: int = 512  # the maximum number of query rows in a block
    attention_vmem_bytes: int = DEFAULT_VMEM_BYTES
    prefetch_bytes: int = 2 * MIB  # of pages in flight: over a microsecond of a core's bandwidth
    core_count: int = 1  # TensorCores that share a kernel's grid


_V4 = TpuBlocks(core_count=2)
_V5E = TpuBlocks((1024, 1024), 2048, 512, 32 * MIB, 4 * MIB)
_V5P = TpuBlocks((512, 1024), 2048, 512, 32 * MIB, 4 * MIB, core_count=2)
_V6E = TpuBlocks((1024, 2048), 4096, 1024, 56 * MIB, 4 * MIB)
_7X = TpuBlocks((1024, 1024), 2048, 1024, 56 * MIB, 8 * MIB)
_BLOCKS_BY_DEVICE_KIND = {
    "TPU v4": _V4,
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
    "TPU7x": _7X,
}


def get_device_kind() -> str:
    """Return the kind of the current mesh's device, which may be abstract, or the default one's."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    return device.device_kind


def get_tpu_blocks() -> TpuBlocks:
    return _BLOCKS_BY_DEVICE_KIND.get(get_device_kind(), TpuBlocks())


def get_vmem_limit(required_bytes: int) -> int | None:
    """Return a kernel's `vmem_limit_bytes`: None if the compiler's default is sufficient."""
    return required_bytes if required_bytes > DEFAULT_VMEM_BYTES else None


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
