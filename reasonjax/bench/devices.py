"""The devices that a benchmark runs on: their description, and their peak rates."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from reasonjax.bench.hardware import Pod, pod_of
from reasonjax.nn.params import Compute
from reasonjax.sharding.layout import slice_count

_REPEAT_COUNT = 8
_COLUMN_COUNT = 4096


class Ceilings(NamedTuple):
    """Peak rates of all devices together."""

    flops_per_second: float
    bytes_per_second: float
    source: str  # "published" or "measured"


def describe_devices() -> str:
    count, kind = jax.device_count(), jax.devices()[0].device_kind
    if jax.default_backend() != "cpu":
        return f"{count} x {kind}"
    return "1 CPU device" if count == 1 else f"{count} simulated CPU devices"


def detect_pod() -> Pod | None:
    """Return the pod that JAX's devices form, or None if they are not TPUs of a known kind."""
    return pod_of(jax.devices()[0].device_kind, jax.device_count(), slice_count())


def get_ceilings(compute: Compute) -> Ceilings:
    """Return a TPU's published peaks, or else measure one device."""
    if pod := detect_pod():
        bandwidth = pod.slices * pod.chips * pod.chip.memory_bandwidth
        return Ceilings(pod.peak_flops, bandwidth, "published")
    count = 1 if _is_cpu() else jax.device_count()  # simulated devices share one processor
    return Ceilings(count * measure_matmul_rate(compute), count * _measure_bandwidth(), "measured")


def measure_matmul_rate(compute: Compute) -> float:
    """Return one device's FLOPs per second in `compute.dtype`."""
    size = 2048 if _is_cpu() else 8192
    square = jnp.ones((size, size), compute.dtype)
    matmul = jax.jit(lambda array: jnp.matmul(array, array.T, preferred_element_type=jnp.float32))
    with compute.precision():
        return 2 * size**3 / _measure_best_seconds(lambda: matmul(square))


def _measure_bandwidth() -> float:
    """Return the bytes per second at which one device reads an array larger than its caches."""
    matrix = jnp.ones((2**15 if _is_cpu() else 2**17, _COLUMN_COUNT), jnp.float32)
    vector = jnp.ones(_COLUMN_COUNT, jnp.float32)
    multiply, reduce = jax.jit(jnp.matmul), jax.jit(lambda array: array.sum(-1))
    programs = lambda: multiply(matrix, vector), lambda: reduce(matrix)
    return matrix.nbytes / min(map(_measure_best_seconds, programs))


def _measure_best_seconds(program: Callable[[], jax.Array]) -> float:
    call_count = 1 if _is_cpu() else 8  # queued calls hide an accelerator's dispatch latency
    seconds = []
    for _ in range(_REPEAT_COUNT):
        started = time.perf_counter()
        jax.block_until_ready([program() for _ in range(call_count)])
        seconds.append((time.perf_counter() - started) / call_count)
    return min(seconds)


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"
