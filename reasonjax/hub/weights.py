"""Reading safetensors files onto a mesh. Each host reads only the slices that its devices hold."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open

from reasonjax.errors import UserError
from reasonjax.nn.params import Tree, abstract, declare
from reasonjax.nn.spec import ModelSpec

SCORE = "score.weight"  # a classifier's head
_TRUNK = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "output": "lm_head.weight",
}
_LAYER = {
    "attention_norm": "input_layernorm.weight",
    "query": "self_attn.q_proj.weight",
    "key": "self_attn.k_proj.weight",
    "value": "self_attn.v_proj.weight",
    "out": "self_attn.o_proj.weight",
    "query_bias": "self_attn.q_proj.bias",
    "key_bias": "self_attn.k_proj.bias",
    "value_bias": "self_attn.v_proj.bias",
    "query_norm": "self_attn.q_norm.weight",
    "key_norm": "self_attn.k_norm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
}
_POST_NORMS = {  # Gemma gives post_attention_layernorm another meaning
    "attention_post_norm": "post_attention_layernorm.weight",
    "mlp_norm": "pre_feedforward_layernorm.weight",
    "mlp_post_norm": "post_feedforward_layernorm.weight",
}
_NOT_WEIGHTS = re.compile(r"rotary_emb\.inv_freq|vision_tower\.|multi_modal_projector\.")
_FLOATS = ("F64", "F32", "F16", "BF16")


def tensor_names(spec: ModelSpec) -> Tree:
    """`Params.weights` with transformers' name for each array, or a list of one name per layer."""
    declared = declare(spec)
    in_layer = _LAYER | _POST_NORMS if spec.post_norms else _LAYER
    layers = {
        name: [f"model.layers.{layer}.{in_layer[name]}" for layer in range(spec.layers)]
        for name in declared.pop("layers")
    }
    return {name: _TRUNK[name] for name in declared} | {"layers": layers}


def read_weights(
    files: Iterable[Path], spec: ModelSpec, mesh: Mesh, matrix_dtype: str = "float32"
) -> Tree:
    """Read `Params.weights`, after checking every tensor's name and shape."""
    targets, names = abstract(declare(spec), mesh, matrix_dtype), tensor_names(spec)
    with open_tensors(files) as tensors:
        tensors.pop(SCORE, None)
        if spec.tied:
            _drop_tied_copy(tensors)
        _check(tensors, _shapes(targets, names))
        return jax.tree.map(lambda target, name: _place(target, name, tensors), targets, names)


@contextlib.contextmanager
def open_tensors(files: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """Tensors by name, which are read when they are sliced."""
    with contextlib.ExitStack() as stack:
        tensors = {}
        for file in files:
            try:
                opened = stack.enter_context(safe_open(file, framework="numpy"))
            except (OSError, SafetensorError) as error:
                raise UserError(f"{file} is missing or damaged; fetch it again. {error}") from error
            for name in opened.offset_keys():
                if not _NOT_WEIGHTS.search(name):
                    tensors[name.replace("language_model.", "")] = opened.get_slice(name)
        yield tensors


def _shapes(targets: Tree, names: Tree) -> dict[str, tuple[int, ...]]:
    shapes = {name: targets[key].shape for key, name in names.items() if key != "layers"}
    for key, per_layer in names["layers"].items():
        shapes |= dict.fromkeys(per_layer, targets["layers"][key].shape[1:])
    return shapes


def _drop_tied_copy(tensors: dict[str, Any]) -> None:
    """Some tied models store the table twice. A head of its own means that the config is wrong."""
    head, embedding = tensors.pop(_TRUNK["output"], None), tensors.get(_TRUNK["embedding"])
    if head is not None and embedding is not None and not np.array_equal(head[:1], embedding[:1]):
        raise UserError(
            "config.json ties the output to the embedding, but lm_head.weight differs from it. "
            "Set tie_word_embeddings to false."
        )


def _check(tensors: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> None:
    remedy = "The weights and config.json must come from the same model."
    for problem, names in (
        ("lack", shapes.keys() - tensors),
        ("also hold", tensors.keys() - shapes),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"The weights {problem} {min(names)}{more}. {remedy}")
    for name, shape in shapes.items():
        found, dtype = tuple(tensors[name].get_shape()), tensors[name].get_dtype()
        if dtype not in _FLOATS:
            raise UserError(f"{name} is stored as {dtype}. Use a model that is not quantised.")
        if found != shape:
            raise UserError(f"{name} has shape {found}, where {shape} is expected. {remedy}")


def _place(
    target: jax.ShapeDtypeStruct, names: str | list[str], tensors: dict[str, Any]
) -> jax.Array:
    """One weight on its devices. The host holds one shard at a time, read once for all replicas."""
    sharding = target.sharding
    holders = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(target.shape).items():
        holders[index].append(device)
    placed = []
    for index, devices in holders.items():
        shard = _allocate_aligned(sharding.shard_shape(target.shape), target.dtype)
        if isinstance(names, str):
            shard[...] = tensors[names][index]
        else:
            for layer, name in enumerate(names):
                shard[layer] = tensors[name][index[1:]]
        placed += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    return jax.make_array_from_single_device_arrays(target.shape, sharding, placed)


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which a CPU device takes without a copy."""
    size = dtype.itemsize * math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
