"""How much of the logits exists at one time. Block sizes change speed, and results by rounding."""

import os
from dataclasses import asdict, dataclass

from reasonjax.errors import UserError, unknown
from reasonjax.kernels.tpu_blocks import LANES, get_device_kind, get_tpu_blocks

VARIABLE = "REASONJAX_BLOCKS"


@dataclass(frozen=True)
class Blocks:
    chunk: int = 2048
    """Words in each turn of the loop over the vocabulary."""
    tokens: int = 512
    """Tokens in a Pallas block."""
    words: int = 512
    """Words in a Pallas block."""
    width: int = 512
    """The most bfloat16 features in a Pallas block. Float32 takes half as many."""
    kept: int = 256
    """MiB of logits that the XLA version may keep for the backward pass, to spare a product."""

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            if name != "kept" and (size <= 0 or size % LANES):
                raise UserError(f"Block size {name}={size} must be a positive multiple of {LANES}.")

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in asdict(self).items())


def configured_blocks() -> Blocks:
    """Return the device's sizes, overridden by REASONJAX_BLOCKS (as in chunk=2048,tokens=1024)."""
    tpu_blocks = get_tpu_blocks()
    tokens, words = tpu_blocks.logits_shape
    sizes = {"chunk": tpu_blocks.logits_chunk, "tokens": tokens, "words": words}
    if get_device_kind() == "cpu":
        sizes["chunk"] = 512  # so that a chunk's logits stay in the cache
    for part in filter(None, os.environ.get(VARIABLE, "").split(",")):
        name, _, size = (word.strip() for word in part.partition("="))
        if name not in asdict(Blocks()):
            raise unknown(f"{VARIABLE} entry", name, asdict(Blocks()))
        if not size.isdecimal():
            raise UserError(f"{VARIABLE}: give {name} a number, as in {Blocks()}.")
        sizes[name] = int(size)
    return Blocks(**sizes)
