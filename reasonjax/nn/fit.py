"""Which layouts can divide a model."""

from reasonjax.errors import UserError
from reasonjax.nn.params import count, declare
from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.layout import Layout, all_layouts, parse_layout

_MOST_SUGGESTED = 12
# Fractions of a device's memory. Rollout weights fit if they are within the second, or if they and
# the state of full training (float32 weights, two moments and a reference) are within the third.
_SMALL_WEIGHT_FRACTION, _SAFE_WEIGHT_FRACTION, _MAX_RESIDENT_FRACTION = 1 / 16, 1 / 4, 3 / 4
_STATE_BYTES_PER_PARAMETER = 14


def obstacle(spec: ModelSpec, layout: Layout) -> str | None:
    """Why `layout` cannot divide the model, or None if it can."""
    splits = [
        (spec.kv_heads, "key-value heads", layout.tensor, "tensor"),
        (spec.mlp_width, "MLP columns", layout.tensor, "tensor"),
        (spec.vocab_size, "vocabulary rows", layout.tensor, "tensor"),
        (spec.width, "hidden columns", layout.fsdp * layout.sequence, "fsdp x sequence"),
    ]
    for size, what, parts, axes in splits:
        if size % parts:
            return f"{size} {what} do not divide by {axes} = {parts}"
    return None


def valid_layouts(spec: ModelSpec, devices: int) -> list[Layout]:
    return [layout for layout in all_layouts(devices) if not obstacle(spec, layout)]


def choose_rollout_layout(spec: ModelSpec, training: Layout, memory: float) -> Layout:
    """Return a layout that gathers no weight while decoding, if one fits in a device's `memory`.

    Tensor shards shrink the weights that each decode step reads and enlarge the KV pool, at the
    cost of collectives. So there are as few as make the weights small, or else as many as divide
    the model.
    """
    parameter_count = count(declare(spec))
    candidates = [
        layout
        for layout in valid_layouts(spec, training.devices)
        if layout.fsdp == layout.sequence == 1
        and layout.data % training.data == 0
        and layout.tensor >= training.tensor
    ]
    for layout in candidates:
        weight_fraction = 2 * parameter_count / layout.tensor / memory
        if weight_fraction <= _SMALL_WEIGHT_FRACTION:
            return layout
    state_bytes = _STATE_BYTES_PER_PARAMETER * parameter_count * training.data / training.devices
    limit = max(_SAFE_WEIGHT_FRACTION, _MAX_RESIDENT_FRACTION - state_bytes / memory)
    return candidates[-1] if candidates and weight_fraction <= limit else training


def choose_layout(text: str, spec: ModelSpec, devices: int, slices: int = 1) -> Layout:
    """The layout that `text` names. `auto` is as much FSDP as divides the model within a slice."""
    valid = [layout for layout in valid_layouts(spec, devices) if layout.data % slices == 0]
    valid.sort(key=lambda layout: (layout.sequence, layout.tensor, -layout.fsdp))
    if text == "auto":
        return valid[0]
    layout = parse_layout(text, devices)
    if reason := obstacle(spec, layout):
        others = "; ".join(map(str, valid[:_MOST_SUGGESTED]))
        raise UserError(f"Layout {layout} cannot divide this model: {reason}. These can: {others}")
    return layout
