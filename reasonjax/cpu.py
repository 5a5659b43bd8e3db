"""What matters only when the devices are this machine's own processor."""

import ctypes
import functools
import importlib.util
import os
import platform
from pathlib import Path

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


@functools.cache
def _read_cpu_flags() -> set[str]:
    description = Path("/proc/cpuinfo")
    return set(description.read_text().split()) if description.exists() else set()


def has_fast_bfloat16() -> bool:
    return "avx512_bf16" in _read_cpu_flags()


def has_only_avx2() -> bool:
    return _read_cpu_flags() & {"avx2", "avx512f"} == {"avx2"}


def reuse_freed_memory() -> None:
    """Keep freed memory in this process, unless JAX may use an accelerator.

    XLA asks for its scratch memory at every call. glibc would map that afresh each time, and the
    page faults would cost a fifth of a step. Only the first arena can hold large blocks, so call
    this before importing anything that starts a thread.
    """
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_plugin
    if on_cpu and platform.libc_ver()[0] == "glibc":
        for option, value in (_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1):
            ctypes.CDLL(None).mallopt(option, value)
