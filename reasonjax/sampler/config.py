"""The engine's shapes and limits. `reasonjax plan` estimates from the same values."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

from reasonjax.batch import power_of_two
from reasonjax.errors import UserError
from reasonjax.nn.params import count, declare
from reasonjax.nn.spec import ModelSpec

# The share of a device's free memory that the KV pool may take. An accelerator needs the rest for
# activations and logits. A CPU shares its memory with other processes.
ACCELERATOR_POOL_FRACTION = 0.85
CPU_POOL_FRACTION = 0.25
# While requests are queued, a decode dispatch ends once fewer than this share of its rows are live.
REFILL_FRACTION = 0.95

_PROMPT_TOKENS_PER_SLOT = 256
# Small jobs all get a pool of one size, and so share their compiled programs.
_MIN_POOL_TOKENS, _MIN_POOL_BYTES = 2**14, 2**24
_MIN_LARGE_CPU_PARAMETERS = 20_000_000


@dataclass(frozen=True)
class EngineConfig:
    """Counts are for one replica. The defaults suit a TPU; see `choose_engine_config`.

    Attributes:
        page_size: Tokens in a page of the KV cache.
        decode_batch_sizes: Ascending sizes of the decode programs. The last is the slot count.
        prefill_chunk_sizes: Ascending token counts of the prefill programs.
        decode_tile_size: The most decoding sequences that share one read of a page.
        prefill_tile_size: The most prompt tokens that share one read of a page.
        separate_private_reads: Whether pages with one reader are attended to without a tile.
        steps_per_dispatch: The most tokens that a sequence gains before the scheduler runs again.
        copies_per_dispatch: Pages that one call of the copy program duplicates.
        fuse_layers: Whether a dispatch is one program. Otherwise the host calls one compiled layer
            repeatedly, which compiles far sooner and costs a large model on a CPU nothing.
        max_page_count: The limit on the pool. By default, what free memory allows.
        memory_share: The part of the default limit that this engine takes, if it is not alone.
        retain_prefixes: Whether the pool grows to keep finished sequences before it evicts them.
    """

    page_size: int = 128
    decode_batch_sizes: tuple[int, ...] = (8, 32, 64, 128, 256)
    prefill_chunk_sizes: tuple[int, ...] = (256, 1024, 4096)
    decode_tile_size: int = 8
    prefill_tile_size: int = 128
    separate_private_reads: bool = False
    steps_per_dispatch: int = 32
    copies_per_dispatch: int = 32
    fuse_layers: bool = True
    max_page_count: int | None = None
    memory_share: float = 1.0
    retain_prefixes: bool = False

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            sizes = value if isinstance(value, tuple) else (value,)
            if value is None or isinstance(value, bool):
                continue
            if not sizes or sizes[0] <= 0 or list(sizes) != sorted(set(sizes)):
                ordering = " and ascending" * isinstance(value, tuple)
                raise UserError(f"EngineConfig.{name} is {value}; it must be positive{ordering}.")

    @property
    def slot_count(self) -> int:
        return self.decode_batch_sizes[-1]

    def count_pages(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def get_batch_size(self, sequence_count: int) -> int:
        """Return the smallest decode batch that holds `sequence_count`, or else the largest."""
        sizes = self.decode_batch_sizes
        return next((size for size in sizes if size >= sequence_count), sizes[-1])

    def get_chunk_size(self, token_count: int) -> int:
        """Return the next prefill chunk for `token_count` tokens, with little padding."""
        sizes = self.prefill_chunk_sizes
        return max(size for size in sizes if size < token_count + sizes[0])

    def limit_slots(self, sequence_count: int) -> Self:
        """Return a config whose largest decode batch just holds `sequence_count` sequences."""
        if sequence_count >= self.slot_count:
            return self
        tiled = math.ceil(sequence_count / self.decode_tile_size) * self.decode_tile_size
        largest = min(max(tiled, self.decode_batch_sizes[0]), self.get_batch_size(sequence_count))
        sizes = (*(size for size in self.decode_batch_sizes if size < largest), largest)
        return dataclasses.replace(self, decode_batch_sizes=sizes)


def choose_engine_config(spec: ModelSpec, backend: str, kernels: str = "auto") -> EngineConfig:
    """Return the defaults for a model on the JAX backend `cpu`, `gpu` or `tpu`."""
    if backend != "cpu":
        return EngineConfig()
    config = EngineConfig(
        page_size=32,
        decode_tile_size=8,
        prefill_tile_size=32,
        separate_private_reads=kernels != "pallas",
    )
    if count(declare(spec)) < _MIN_LARGE_CPU_PARAMETERS:
        return dataclasses.replace(
            config, decode_batch_sizes=(16, 64, 128, 256), prefill_chunk_sizes=(256,)
        )
    # From 32 rows on the matmuls are compute-bound, so a larger batch would only take memory.
    return dataclasses.replace(
        config,
        decode_batch_sizes=(1, 4, 8, 16, 24, 32, 48, 64),
        prefill_chunk_sizes=(32, 64, 256),
        decode_tile_size=16,
        steps_per_dispatch=8,
        copies_per_dispatch=4,
        fuse_layers=False,
    )


def get_token_bytes(spec: ModelSpec, itemsize: int, tensor_shards: int) -> int:
    """Return the bytes that one token's keys and values take on one device."""
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * itemsize // tensor_shards


def estimate_pool_tokens(
    sequence_count: int, max_tokens: int, token_bytes: int, context: int = 2**31
) -> int:
    """Return the first size of a pool for `sequence_count` concurrent responses.

    It ignores the lengths of the prompts, so that every step of a run has the same shapes.
    """
    expected = sequence_count * (max_tokens + min(_PROMPT_TOKENS_PER_SLOT, context // 8))
    return power_of_two(max(expected, min(_MIN_POOL_TOKENS, _MIN_POOL_BYTES // token_bytes)))
