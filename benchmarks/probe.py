"""Prints a library's best matrix-product rates in FLOP/s: `probe.py jax|torch cpu|gpu`."""

import json
import sys
import time
from collections.abc import Callable

# For each device: a feed-forward product of its workload, and one large enough to reach the peak.
SHAPES = {
    "cpu": [(1024, 576, 1536), (2048, 2048, 2048)],
    "gpu": [(8192, 1536, 8960), (8192, 8192, 8192)],
}
SECONDS = 0.5


def jax_product(dtype: str, rows: int, inner: int, columns: int) -> Callable[[], object]:
    import jax
    import jax.numpy as jnp

    left, right = jnp.ones((rows, inner), dtype), jnp.ones((inner, columns), dtype)
    product = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.float32))
    return lambda: product(left, right).block_until_ready()


def torch_product(dtype: str, rows: int, inner: int, columns: int) -> Callable[[], object]:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"  # compare.py hides an unused GPU
    left = torch.ones(rows, inner, dtype=getattr(torch, dtype), device=device)
    right = torch.ones(columns, inner, dtype=left.dtype, device=device)
    return lambda: torch.nn.functional.linear(left, right)[0, 0].item()  # item() synchronizes


def best_seconds(product: Callable[[], object]) -> float:
    product()  # compiles
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        product()
        times.append(time.perf_counter() - start)
    return min(times)


def main(library: str, device: str) -> None:
    # PyTorch's rates only choose a type, and its bf16 can be very slow: one shape is enough.
    shapes = SHAPES[device]
    make, shapes = (jax_product, shapes) if library == "jax" else (torch_product, shapes[:1])
    rates = {
        dtype: max(2 * m * k * n / best_seconds(make(dtype, m, k, n)) for m, k, n in shapes)
        for dtype in ("float32", "bfloat16")
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
