"""Several hosts. Every host makes the same calls here, in the same order."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from reasonjax.errors import UserError
from reasonjax.sharding.axes import Axis, partition


def start() -> None:
    """Join the other hosts, if REASONJAX_COORDINATOR says that there are any."""
    coordinator = os.environ.get("REASONJAX_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    if coordinator == "auto":
        jax.distributed.initialize()
        return
    try:
        count, index = (
            int(os.environ[f"REASONJAX_{name}"]) for name in ("PROCESSES", "PROCESS_ID")
        )
    except (KeyError, ValueError) as error:
        raise UserError(
            "With a coordinator's address, set REASONJAX_PROCESSES and REASONJAX_PROCESS_ID too."
        ) from error
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


def is_writer() -> bool:
    """Whether this is the one host that prints and writes logs."""
    return jax.process_index() == 0


def gather[T](produce: Callable[[], list[T]]) -> list[T]:
    """Every host's `produce()`, joined in host order. The items must be plain JSON.

    An error on one host is raised on all, so that none is left waiting.
    """
    if jax.process_count() == 1:
        return produce()
    try:
        message: dict[str, Any] = {"items": produce()}
    except UserError as error:
        message = {"error": str(error)}
    except Exception as error:
        _exchange(json.dumps({"error": f"Host {jax.process_index()} failed: {error!r}"}).encode())
        raise
    messages = [json.loads(text) for text in _exchange(json.dumps(message).encode())]
    for message in messages:
        if "error" in message:
            raise UserError(message["error"])
    return [item for message in messages for item in message["items"]]


def _exchange(text: bytes) -> list[bytes]:
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Each size compiles a program, so round up; JSON ignores the trailing spaces.
    padded = np.frombuffer(text.ljust(1 << max(longest.bit_length(), 10)), np.uint8)
    return [row.tobytes() for row in multihost_utils.process_allgather(padded)]


def share_map[T, R](function: Callable[[list[T]], list[R]], items: Sequence[T]) -> list[R]:
    """`function(items)`, with each host doing a contiguous share of the work."""
    host, count = jax.process_index(), jax.process_count()
    share = list(items[len(items) * host // count : len(items) * (host + 1) // count])
    return gather(lambda: function(share) if share else [])


def on_writer[T](produce: Callable[[], T]) -> T:
    """Run `produce` on the writing host alone, and give every host its result or its error."""
    return gather(lambda: [produce()] if is_writer() else [])[0]


def together(check: Callable[[], object]) -> None:
    """Run `check` on every host. If one refuses, all do."""
    gather(lambda: [check()])


def place(array: np.ndarray, mesh: Mesh, *axes: Axis) -> jax.Array:
    """Spread an array that every host holds whole."""
    sharding = NamedSharding(mesh, partition(*axes))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def fetch(array: jax.Array) -> np.ndarray:
    """The whole array, on every host."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
