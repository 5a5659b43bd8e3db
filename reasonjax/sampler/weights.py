"""The weights as the engine reads them: merged, in the compute type, and split by layer."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from reasonjax.model import Model, load_model, rollout_params
from reasonjax.nn.layer import is_unstacked
from reasonjax.nn.params import Params, Tree, declare
from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.axes import Axis, constrain


def prepare_weights(model: Model) -> Params:
    """Return the model's weights on its rollout mesh. A model from `load_policy` is not copied."""
    if is_unstacked(model.params):
        return model.params
    params, stacks = _detach_stacks(rollout_params(model))
    with jax.set_mesh(model.rollout_mesh):
        return unstack_layers(params, stacks)


def load_policy(
    name: str,
    *,
    layout: str = "auto",
    step: int | None = None,
    transform: Callable[[Model], Model] | None = None,
) -> Model:
    """Load a model that will only be sampled from, with one copy of its weights.

    `transform` may change the model, such as by adding tokens, before its layers are unstacked.
    """
    model = load_model(name, layout=layout, step=step, trainable=False)
    model = transform(model) if transform else model
    params, stacks = _detach_stacks(rollout_params(model))
    model = dataclasses.replace(model, params=params, mesh=model.rollout_mesh)
    with jax.set_mesh(model.mesh):
        return dataclasses.replace(model, params=unstack_layers(params, stacks))


def unstack_layers(params: Params, stacks: dict[str, jax.Array]) -> Params:
    """Return `params` with a list of layers. It empties `stacks`, to free each as it is split."""
    layers: list[Tree] = [{} for _ in range(params.spec.layers)]
    for name in list(stacks):
        arrays = _unstack(stacks.pop(name), axes=_get_layer_axes(params.spec, name))
        for layer, array in zip(layers, jax.block_until_ready(arrays), strict=True):
            layer[name] = array
    return params.replace(weights=params.weights | {"layers": layers})


def get_host_model(model: Model) -> Model | None:
    """Return this host's replicas as a model of their own, if each replica lies within a host."""
    mesh = model.rollout_mesh
    replicas = mesh.devices.reshape(-1, mesh.shape["tensor"])
    owners = np.vectorize(lambda device: device.process_index)(replicas)
    if len(replicas) != mesh.shape["data"] or (owners != owners[:, :1]).any():
        return None
    devices = replicas[owners[:, 0] == jax.process_index()]
    local_mesh = Mesh(devices[:, None, None], mesh.axis_names, axis_types=mesh.axis_types)

    def localize(array: jax.Array) -> jax.Array:
        sharding = NamedSharding(local_mesh, array.sharding.spec)  # type: ignore[attr-defined]
        shards = [shard.data for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)

    params = jax.tree.map(localize, prepare_weights(model))
    return dataclasses.replace(model, params=params, mesh=local_mesh, rollout_mesh=local_mesh)


def _detach_stacks(params: Params) -> tuple[Params, dict[str, jax.Array]]:
    return params.replace(weights=params.weights | {"layers": None}), dict(params.weights["layers"])


def _get_layer_axes(spec: ModelSpec, name: str) -> tuple[Axis, ...]:
    return declare(spec)["layers"][name].axes[1:]


@partial(jax.jit, static_argnames="axes")
def _unstack(stack: jax.Array, *, axes: tuple[Axis, ...]) -> list[jax.Array]:
    return [constrain(array, *axes) for array in jnp.unstack(stack)]
