"""Logical axes. Arrays name what their dimensions mean, and one table maps that to the mesh."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

type Axis = str | None

MESH_AXES = ("data", "fsdp", "sequence", "tensor")

RULES: dict[str, tuple[str, ...]] = {
    # Activations
    "rows": ("data", "fsdp"),
    "length": ("sequence",),
    # The replica axis of a gradient accumulator
    "replicas": ("data",),
    # A weight's model width. Sequence shards see different tokens, so they split weights too.
    "embed": ("fsdp", "sequence"),
    # Weights and activations
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


# Part of the cache key of `jax.jit`, because it changes what a function traces.
_is_inside_replica = jax.make_user_context(False)


def map_replicas(function: Callable[..., Any], axes: Any, *arguments: Any) -> Any:
    """Map `function` over the `axes` of its arguments and results, which are sharded over `data`.

    Inside, arrays belong to one data-parallel replica, and logical axes omit `data`. This is a
    `vmap` because XLA's partitioner aborts on gathers inside a `shard_map` over `data` alone.
    """
    with _is_inside_replica(True):
        return jax.vmap(function, axes, axes, spmd_axis_name="data")(*arguments)


def _get_mesh_axes(axis: str) -> tuple[str, ...]:
    return tuple(name for name in RULES[axis] if name != "data" or not _is_inside_replica.value)


def partition(*axes: Axis) -> PartitionSpec:
    """The mesh axes that split each logical axis; `None` is never split."""
    return PartitionSpec(*(_get_mesh_axes(axis) if axis else None for axis in axes))


def shards(axis: str) -> int:
    """Into how many parts the current mesh splits a logical axis."""
    sizes = jax.sharding.get_abstract_mesh().shape
    count = 1
    for name in _get_mesh_axes(axis):
        count *= sizes.get(name, 1)
    return count


def constrain(array: jax.Array, *axes: Axis) -> jax.Array:
    """Lay `array` out by its logical axes on the current mesh, if there is one."""
    if jax.sharding.get_abstract_mesh().empty:
        return array
    return jax.lax.with_sharding_constraint(array, partition(*axes))
