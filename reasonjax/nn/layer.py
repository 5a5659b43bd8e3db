"""One transformer layer. Training and decoding differ only in how they attend."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reasonjax.nn.params import Params, Tree
from reasonjax.nn.rotary import Rotation, rotate, rotation
from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.axes import Axis, constrain, shards

# (query, key, value, window) -> (output, whatever the caller wants to keep)
type Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None], tuple[jax.Array, Any]]

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}
_FEW_TOKENS = 64

# Norms and activations are quicker to recompute in the backward pass than to store.
_keep_only_products = partial(
    jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False
)


class Layer(NamedTuple):
    weights: Tree
    lora: Tree
    windowed: jax.Array | np.ndarray


def is_unstacked(params: Params) -> bool:
    """Whether `weights["layers"]` is a list of layers, as the inference engine keeps them."""
    return isinstance(params.weights["layers"], list)


def stacked_layers(params: Params) -> Layer:
    windowed = np.isin(np.arange(params.spec.layers), params.spec.windowed_layers)
    layers = params.weights["layers"]
    if is_unstacked(params):
        layers = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)
    return Layer(layers, params.lora, windowed)


def get_unstacked_layers(params: Params) -> list[Layer]:
    """The layers of weights for which `is_unstacked` holds. They have no adapter."""
    return [
        Layer(weights, None, np.array(index in params.spec.windowed_layers))
        for index, weights in enumerate(params.weights["layers"])
    ]


def rotations(spec: ModelSpec, position: jax.Array) -> list[Rotation]:
    """The rotation of ordinary layers, then that of windowed layers if it differs."""
    ropes = [rope for rope in (spec.rope, spec.window_rope) if rope]
    return [rotation(rope, spec.head_dim, position) for rope in ropes]


def norm(spec: ModelSpec, x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + spec.norm_epsilon)
    return (wide * (spec.norm_offset + weight)).astype(x.dtype)


def project(x: jax.Array, matrix: jax.Array, dtype: Any = None) -> jax.Array:
    """`[rows, length, inputs]` times `[outputs, inputs]`."""
    product = partial(jnp.einsum, preferred_element_type=dtype)
    matrix = matrix.astype(x.dtype)
    if jax.default_backend() != "cpu" or shards("length") > 1:
        return product("rli,oi->rlo", x, matrix)
    # On a CPU only a plain matrix product has a gradient that needs no transposed copies.
    flat = x.reshape(-1, x.shape[-1])
    if len(flat) > _FEW_TOKENS or x.dtype != jnp.float32:
        return product("ti,oi->to", flat, matrix).reshape(*x.shape[:2], -1)
    # It also repacks the right operand on every call, which for few tokens costs more than the
    # product. The barrier stops XLA from swapping the operands back; it would widen bfloat16.
    transposed = jax.lax.optimization_barrier(product("oi,ti->ot", matrix, flat))
    return transposed.T.reshape(*x.shape[:2], -1)


def apply_layer(
    params: Params,
    layer: Layer,
    x: jax.Array,
    turns: list[Rotation],
    attend: Attend,
    length_axis: Axis,
) -> tuple[jax.Array, Any]:
    """Advance `[rows, length, width]` by one layer."""
    spec, weights = params.spec, layer.weights

    def linear(name: str, x: jax.Array, axis: Axis = None) -> jax.Array:
        y = project(x, weights[name])
        if layer.lora:
            y += project(
                params.lora_scale * project(x, layer.lora[name]["a"]), layer.lora[name]["b"]
            )
        if f"{name}_bias" in weights:
            y += weights[f"{name}_bias"].astype(y.dtype)
        return constrain(y, "rows", length_axis, axis)

    def normed(name: str, x: jax.Array) -> jax.Array:
        return norm(spec, x, weights[f"{name}_norm"]) if f"{name}_norm" in weights else x

    def heads(name: str, x: jax.Array) -> jax.Array:
        return normed(name, linear(name, x, "heads").reshape(*x.shape[:2], -1, spec.head_dim))

    turn, window = turns[0], None
    if spec.window_rope:
        turn = jax.tree.map(partial(jnp.where, layer.windowed), turns[1], turn)
    if spec.window and spec.windowed_layers:
        window = jnp.where(layer.windowed, spec.window, np.iinfo(np.int32).max)

    @_keep_only_products
    def before_attention(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        h = normed("attention", x)
        return rotate(heads("query", h), turn), rotate(heads("key", h), turn), heads("value", h)

    @_keep_only_products
    def mlp(x: jax.Array) -> jax.Array:
        h = normed("mlp", x)
        # In float32, so that each value is rounded once, and not after every operation.
        gate, up = (linear(name, h, "mlp").astype(jnp.float32) for name in ("gate", "up"))
        h = (_ACTIVATIONS[spec.activation](gate) * up).astype(x.dtype)
        return normed("mlp_post", linear("down", h))

    query, key, value = before_attention(x)
    attended, kept = attend(query, key, value, window)
    x += normed("attention_post", linear("out", attended.reshape(*x.shape[:2], -1)))
    return x + mlp(x), kept
