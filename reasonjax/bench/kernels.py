"""`reasonjax bench kernels`: time the log-probability kernels, and pick their block sizes.

JAX is imported inside the functions, so that `--help` does not wait for it.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import time
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal

from reasonjax.config import require_at_least
from reasonjax.errors import UserError

if TYPE_CHECKING:
    from jax import Array

    from reasonjax.kernels.logprobs.blocks import Blocks

CHUNKS = (256, 512, 1024, 2048, 4096, 8192)
PALLAS_SIZES = (256, 512, 1024, 2048)
WORTHWHILE = 0.97  # a smaller gain than 3% is more likely noise


@dataclass(frozen=True)
class KernelBench:
    """Time each implementation at every combination of sizes, then look for better blocks."""

    tokens: tuple[int, ...] = ()
    """A token count; repeat the flag for more. Default: 1024, and 8192 too on an accelerator."""
    widths: tuple[int, ...] = ()
    """A model width. Default: 576, and 4096 too on an accelerator."""
    vocabularies: tuple[int, ...] = ()
    """A vocabulary size. Default: 49152, and 151936 too on an accelerator."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is float32 on a CPU and bfloat16 elsewhere."""
    repeats: int = 3
    """Timed calls of each program, after one to warm up. The median is reported."""
    tune: bool = True
    """Look for the best block sizes, at the largest of the sizes."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        require_at_least(self, repeats=1)
        if any(size < 1 for size in (*self.tokens, *self.widths, *self.vocabularies)):
            raise UserError("--tokens, --widths and --vocabularies must be at least 1.")


@dataclass(frozen=True, order=True)
class Workload:
    tokens: int
    width: int
    vocabulary: int
    dtype: str
    kl: bool  # the exact KL to a reference, as well as the log-probability


@dataclass(frozen=True)
class Timing:
    scratch_bytes: int | None  # None when the compiler finds no room
    seconds: float | None  # None when the scratch memory does not fit


def run(settings: KernelBench) -> None:
    import jax

    from reasonjax.kernels.logprobs.blocks import configured_blocks
    from reasonjax.sharding import hosts

    hosts.start()
    workloads, blocks = _workloads(settings), configured_blocks()
    # Timing the Pallas interpreter would say nothing about the kernel.
    fused = ["pallas", "xla"] if jax.default_backend() == "tpu" else ["xla"]
    rows = []
    for work, implementation in itertools.product(workloads, [*fused, "reference"]):
        forward = measure(work, implementation, blocks, settings.repeats, backward=False)
        both = measure(work, implementation, blocks, settings.repeats)
        figures = {
            "implementation": implementation,
            "forward_seconds": forward.seconds,
            "forward_backward_seconds": both.seconds,
            "scratch_bytes": both.scratch_bytes,
        }
        rows.append(asdict(work) | figures)
    best = (
        best_blocks(max(workloads), fused[0], blocks, settings.repeats) if settings.tune else None
    )
    device = jax.local_devices()[0].device_kind
    if not hosts.is_writer():
        return
    if settings.json:
        print(json.dumps({"device": device, "results": rows, "blocks": best and str(best)}))
    else:
        _print_table(f"{device}, {workloads[0].dtype}", rows, best)


def measure(
    work: Workload, implementation: str, blocks: Blocks, repeats: int, backward: bool = True
) -> Timing:
    """Time one program on one device. The backward pass reaches hidden states and the head."""
    import jax

    from reasonjax.kernels import token_stats

    def loss(*arrays: Array) -> Array:
        stats = token_stats(*arrays, implementation=implementation, blocks=blocks)
        return stats.logprob.sum() + (0 if stats.kl is None else stats.kl.sum())

    arrays = _inputs(work)
    function = jax.value_and_grad(loss, (0, 1)) if backward else loss
    try:
        compiled = jax.jit(function).lower(*arrays).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Timing(None, None)
    memory: Any = compiled.memory_analysis()
    if memory.temp_size_in_bytes > _memory_bytes() / 2:
        return Timing(memory.temp_size_in_bytes, None)
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arrays))
        seconds.append(time.perf_counter() - start)
    return Timing(memory.temp_size_in_bytes, statistics.median(seconds[1:]))


def best_blocks(work: Workload, implementation: str, blocks: Blocks, repeats: int) -> Blocks:
    """Starting from `blocks`, vary one size at a time and keep each change that is faster."""

    def seconds(candidate: Blocks) -> float:
        return measure(work, implementation, candidate, repeats).seconds or float("inf")

    choices: dict[str, tuple[int, ...]] = {"chunk": CHUNKS}
    if implementation == "pallas":
        choices |= dict.fromkeys(("tokens", "words", "width"), PALLAS_SIZES)
    to_beat = seconds(blocks)
    for name, sizes in choices.items():
        for size in sorted(set(sizes) - {getattr(blocks, name)}):
            candidate = replace(blocks, **{name: size})
            if (taken := seconds(candidate)) < WORTHWHILE * to_beat:
                blocks, to_beat = candidate, taken
    return blocks


def _workloads(settings: KernelBench) -> list[Workload]:
    import jax

    on_cpu = jax.default_backend() == "cpu"
    usual = 1 if on_cpu else 2
    dtype = settings.dtype if settings.dtype != "auto" else "float32" if on_cpu else "bfloat16"
    sizes = itertools.product(
        settings.tokens or (1024, 8192)[:usual],
        settings.widths or (576, 4096)[:usual],
        settings.vocabularies or (49_152, 151_936)[:usual],
    )
    workloads = [Workload(*size, dtype, kl) for size in sizes for kl in (False, True)]
    largest = max(workloads)
    values = 3 * (largest.tokens + largest.vocabulary) * largest.width  # two models and a gradient
    if values * jax.numpy.dtype(dtype).itemsize > _memory_bytes() / 2:
        raise UserError(
            f"{largest.tokens} tokens and {largest.vocabulary} words of width {largest.width} "
            "need more than half of this device's memory. Give smaller sizes."
        )
    return workloads


@lru_cache(maxsize=1)
def _inputs(work: Workload) -> list[Array]:
    import jax

    def model(seed: int) -> list[Array]:
        normal = partial(jax.random.normal, dtype=work.dtype)
        hidden = normal(jax.random.key(seed), (work.tokens, work.width))
        head = normal(jax.random.key(seed + 1), (work.vocabulary, work.width))
        return [hidden, head * work.width**-0.5]

    targets = jax.random.randint(jax.random.key(0), (work.tokens,), 0, work.vocabulary)
    return [*model(1), targets, *(model(3) if work.kl else [])]


def _memory_bytes() -> int:
    import jax

    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _print_table(title: str, rows: list[dict[str, Any]], best: Blocks | None) -> None:
    import rich
    from rich.table import Column, Table

    from reasonjax.kernels.logprobs.blocks import VARIABLE

    def cell(value: float | None, unit: float) -> str:
        return "no room" if value is None else f"{value / unit:,.1f}"

    names = (
        "tokens",
        "width",
        "words",
        "KL",
        "version",
        "forward\nms",
        "both ways\nms",
        "scratch\nMiB",
    )
    table = Table(*(Column(name, justify="right") for name in names), title=title, box=None)
    for row in rows:
        table.add_row(
            *(str(row[name]) for name in ("tokens", "width", "vocabulary")),
            "yes" if row["kl"] else "no",
            row["implementation"],
            cell(row["forward_seconds"], 1e-3),
            cell(row["forward_backward_seconds"], 1e-3),
            cell(row["scratch_bytes"], 2**20),
        )
    rich.print(table)
    if best:
        print(f"\nTo train with the fastest block sizes found:\n  export {VARIABLE}={best}")
