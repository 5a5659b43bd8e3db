"""A model's weights. Each declares its shape, logical axes and initialiser once, here."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.axes import Axis, constrain, partition

type Tree = Any  # nested dictionaries of arrays

MATRICES = ("query", "key", "value", "out", "gate", "up", "down")


@dataclass(frozen=True)
class Compute:
    """How to run a model. None of this changes what it computes, beyond rounding."""

    dtype: Literal["float32", "bfloat16"] = "float32"  # of matrix products
    remat: bool = False  # recompute each layer in the backward pass
    kernels: Literal["auto", "pallas", "xla", "reference"] = "auto"

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """Unless told otherwise, accelerators round the inputs of float32 products."""
        exact = self.dtype == "float32" and jax.default_backend() != "cpu"
        return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()


class Params(struct.PyTreeNode):
    """A policy, a reference or a reward model.

    Matrices are `[outputs, inputs]`, and those under `weights["layers"]` are stacked by layer.
    `lora[name]` holds `a` and `b`, and the layer's matrix acts as `matrix + lora_scale * b @ a`.
    """

    spec: ModelSpec = struct.field(pytree_node=False)
    words: int = struct.field(pytree_node=False)  # later rows of the output matrix are padding
    weights: Tree
    lora: Tree = None
    heads: Tree = None  # small arrays by name, such as `score`, `[classes, width]`; never split
    lora_scale: float = struct.field(pytree_node=False, default=1.0)
    compute: Compute = struct.field(pytree_node=False, default=Compute())

    @property
    def output_matrix(self) -> jax.Array:
        return self.weights["embedding" if self.spec.tied else "output"]

    @property
    def trainable(self) -> dict[str, Tree]:
        """The fields that training changes. An adapter freezes the weights beneath it."""
        trunk = {"lora": self.lora} if self.lora else {"weights": self.weights}
        return trunk if self.heads is None else trunk | {"heads": self.heads}

    def with_trainable(self, trainable: dict[str, Tree]) -> Self:
        return self.replace(**trainable)


@dataclass(frozen=True)
class Weight:
    """A weight starts as `mean + deviation * normal`."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    deviation: float = 0.0
    mean: float = 0.0

    @property
    def is_matrix(self) -> bool:
        """Whether a frozen model stores it in the compute type, unlike norms, biases and heads."""
        return "embed" in self.axes


def declare(spec: ModelSpec) -> Tree:
    """`Params.weights`, with a `Weight` in place of each array."""
    table = Weight((spec.vocab_size, spec.width), ("vocab", "embed"), spec.width**-0.5)
    final_norm = Weight((spec.width,), (None,), mean=1 - spec.norm_offset)
    weights = {"embedding": table, "layers": _declare_layers(spec), "final_norm": final_norm}
    return weights if spec.tied else weights | {"output": table}


def _declare_layers(spec: ModelSpec) -> dict[str, Weight]:
    def read(outputs: int, axis: str) -> Weight:
        return Weight((spec.layers, outputs, spec.width), (None, axis, "embed"), spec.width**-0.5)

    def write(inputs: int, axis: str) -> Weight:
        # Two matrices a layer add to the residual stream; this keeps its variance near one.
        deviation = (2 * spec.layers * inputs) ** -0.5
        return Weight((spec.layers, spec.width, inputs), (None, "embed", axis), deviation)

    def norm(size: int) -> Weight:
        return Weight((spec.layers, size), (None, None), mean=1 - spec.norm_offset)

    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    layers = {
        "attention_norm": norm(spec.width),
        "query": read(queries, "heads"),
        "key": read(keys, "heads"),
        "value": read(keys, "heads"),
        "out": write(queries, "heads"),
        "mlp_norm": norm(spec.width),
        "gate": read(spec.mlp_width, "mlp"),
        "up": read(spec.mlp_width, "mlp"),
        "down": write(spec.mlp_width, "mlp"),
    }
    if spec.qkv_bias:
        for name in ("query", "key", "value"):
            layers[f"{name}_bias"] = Weight(layers[name].shape[:2], (None, "heads"))
    if spec.qk_norm:
        layers |= {"query_norm": norm(spec.head_dim), "key_norm": norm(spec.head_dim)}
    if spec.post_norms:
        layers |= {"attention_post_norm": norm(spec.width), "mlp_post_norm": norm(spec.width)}
    return layers


def declare_lora(spec: ModelSpec, rank: int) -> Tree:
    """`Params.lora` for every matrix of every layer. `b` starts at zero, and so does the change."""

    def pair(matrix: Weight) -> dict[str, Weight]:
        (layers, outputs, inputs), (_, output_axis, input_axis) = matrix.shape, matrix.axes
        return {
            "a": Weight((layers, rank, inputs), (None, None, input_axis), (3 * inputs) ** -0.5),
            "b": Weight((layers, outputs, rank), (None, output_axis, None)),
        }

    layers = _declare_layers(spec)
    return {name: pair(layers[name]) for name in MATRICES}


def declare_heads(shapes: dict[str, tuple[int, ...]]) -> Tree:
    return {name: Weight(shape, (None,) * len(shape)) for name, shape in shapes.items()}


def count(declared: Tree) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(declared))


def shardings(declared: Tree, mesh: Mesh | AbstractMesh) -> Tree:
    return jax.tree.map(lambda weight: NamedSharding(mesh, partition(*weight.axes)), declared)


def abstract(declared: Tree, mesh: Mesh | AbstractMesh, matrix_dtype: str = "float32") -> Tree:
    """The shape, dtype and sharding of each declared weight. All but matrices are float32."""

    def describe(weight: Weight, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        dtype = jnp.dtype(matrix_dtype if weight.is_matrix else "float32")
        return jax.ShapeDtypeStruct(weight.shape, dtype, sharding=sharding)

    return jax.tree.map(describe, declared, shardings(declared, mesh))


def initialise(declared: Tree, key: jax.Array, mesh: Mesh, matrix_dtype: str = "float32") -> Tree:
    """Fresh weights, each made on the devices that hold it."""
    weights, structure = jax.tree.flatten(declared)

    def draw(key: jax.Array) -> Tree:
        pairs = zip(weights, jax.random.split(key, len(weights)), strict=True)
        drawn = (one.mean + one.deviation * jax.random.normal(key, one.shape) for one, key in pairs)
        targets = abstract(declared, mesh, matrix_dtype)
        tree = jax.tree.unflatten(structure, drawn)
        return jax.tree.map(lambda array, target: array.astype(target.dtype), tree, targets)

    return jax.jit(draw, out_shardings=shardings(declared, mesh))(key)


def declare_fields(params: Params, names: Iterable[str]) -> dict[str, Tree]:
    """Declarations of the named fields of `params`, for their axes."""
    declared = {
        "weights": declare(params.spec),
        "lora": declare_lora(params.spec, 1),  # the rank does not change an axis
        "heads": declare_heads({name: head.shape for name, head in (params.heads or {}).items()}),
    }
    return {name: declared[name] for name in names}


def lay_out(params: Params, fields: dict[str, Tree]) -> dict[str, Tree]:
    """Constrain arrays that stand for fields of `params`, such as gradients, to their layout."""
    declared = declare_fields(params, fields)
    return jax.tree.map(lambda array, weight: constrain(array, *weight.axes), fields, declared)


def merge_lora(params: Params) -> Params:
    """The same function without an adapter."""
    if not params.lora:
        return params
    layers = dict(params.weights["layers"])
    for name, pair in params.lora.items():
        change = jnp.matmul(pair["b"], pair["a"], precision="highest")
        layers[name] = layers[name] + params.lora_scale * change
    merged = params.weights | {"layers": layers}
    return params.replace(weights=merged, lora=None)


@jax.jit
def frozen_copy(params: Params) -> Params:
    """A copy that will not be trained: no adapter or heads, and matrices in the compute type."""

    def copy(array: jax.Array, weight: Weight) -> jax.Array:
        return jnp.array(array, params.compute.dtype if weight.is_matrix else array.dtype)

    weights = jax.tree.map(copy, merge_lora(params).weights, declare(params.spec))
    return params.replace(**lay_out(params, {"weights": weights}), lora=None, heads=None)


def is_frozen(params: Params) -> bool:
    """Whether `frozen_copy(params).weights` would equal `params.weights`, dtypes included."""
    return not params.lora and params.weights["embedding"].dtype == params.compute.dtype


@jax.jit
def lay_out_afresh(params: Params) -> Params:
    """Weights from any layout in the current mesh's, gathered whole one layer at a time.

    Left to itself, the partitioner would gather a whole stack of layers on every device.
    """

    def move(array: jax.Array, weight: Weight) -> jax.Array:
        def part(array: jax.Array) -> jax.Array:
            return constrain(constrain(array), *weight.axes[-array.ndim :])

        return jax.lax.map(part, array) if array.ndim == 3 else part(array)

    weights = jax.tree.map(move, params.weights, declare(params.spec))
    return params.replace(**lay_out(params, {"weights": weights}))
