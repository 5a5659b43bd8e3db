"""What one device holds and does in the update and in resharding, under a layout.

This follows the code that runs on an accelerator: bfloat16 products and rematerialised layers.
"""

from typing import NamedTuple

from reasonjax.bench.counts import BFLOAT16, Counts, held_bytes, tokens_and_depth
from reasonjax.bench.hardware import Pod
from reasonjax.bench.roofline import Phase, Traffic, gather, phase, reduce, reduce_across_slices
from reasonjax.bench.shapes import Packing, estimate_packing, parts
from reasonjax.bench.workload import Workload
from reasonjax.sharding.layout import Layout


class Cost(NamedTuple):
    memory: dict[str, int]  # bytes on a device, beyond the state
    phases: list[Phase]
    engine: dict[str, float] | None = None  # of a rollout: one replica's counts
    is_feasible: bool = True  # False if the KV pool cannot hold the longest sequence


def state_bytes(counts: Counts, work: Workload, layout: Layout) -> dict[str, int]:
    """What stays on a device all through a step. Under LoRA the weights are the reference."""
    copied = work.has_reference and not work.lora_rank
    return {
        "weights": held_bytes([counts.declared, counts.declared_lora], layout),
        "optimiser": 2 * _trained_bytes(counts, layout),
        "reference": held_bytes(counts.declared, layout, BFLOAT16) if copied else 0,
    }


def _trained_bytes(counts: Counts, layout: Layout) -> int:
    return held_bytes(counts.declared_lora or counts.declared, layout)


def update_cost(counts: Counts, work: Workload, layout: Layout, pod: Pod) -> Cost:
    spec, packed = counts.spec, estimate_packing(work, layout, counts.parameters)
    trained = _trained_bytes(counts, layout)
    whole = work.rows_per_device * packed.max_length
    tokens = whole // layout.sequence
    # Each layer's input; one layer's values and their gradients; and whole rows of final states,
    # for the policy, its gradient and the reference.
    activations = spec.layers * tokens * spec.width + 2 * tokens * count_layer_values(
        counts, layout
    )
    activations += (2 + work.has_reference) * whole * spec.width
    # A layer in use, the next on its way, and a gradient; the output matrices, and a gradient.
    tables = 1 + work.has_reference + (not work.lora_rank)
    gathered = 3 * counts.matrices // spec.layers + tables * counts.table
    memory = {
        "gradients": min(layout.data, 2) * trained,  # the accumulator, and its sum over `data`
        "activations": BFLOAT16 * activations,
        "gathered_weights": BFLOAT16 * gathered // layout.tensor,
    }
    # Every pass reads the weights, and accumulating a gradient takes a read and a write.
    read = (4 + work.has_reference) * BFLOAT16 * (counts.matrices + counts.table) / layout.tensor
    flops = _count_update_flops(counts, work, packed) / layout.sequence / layout.tensor
    gradients = phase(
        pod,
        "gradients",
        flops,
        packed.micro_batches * (read + 2 * trained),
        *_update_traffic(counts, work, layout, pod, packed),
    )
    # Replicas sum their float32 accumulators once. The gradient is then read twice, and the
    # weights and both moments are read and written.
    replicas = layout.data // pod.slices
    optimizer = phase(
        pod,
        "optimiser",
        0,
        8 * trained,
        reduce(pod, "all-reduce gradients", trained, replicas, 1),
        reduce_across_slices(pod, "all-reduce across slices", trained / replicas),
    )
    return Cost(memory, [gradients, optimizer])


def count_layer_values(counts: Counts, layout: Layout) -> int:
    """The numbers that a layer computes for each of a device's tokens."""
    spec = counts.spec
    attention = 2 * spec.heads * spec.head_dim + layout.sequence * counts.keys_values
    return 4 * spec.width + (attention + 3 * spec.mlp_width) // layout.tensor


def _count_update_flops(counts: Counts, work: Workload, packed: Packing) -> float:
    """For one shard's rows: forward, again, and backward for two; then the reference's forward.

    Frozen matrices need no gradient. Nothing needs a layer's last product again, unless a norm
    follows it. The exact KL makes the reference's logits twice.
    """
    spec, reference = counts.spec, work.has_reference
    passes = 4 - bool(work.lora_rank)
    spared = 0 if spec.post_norms else spec.layers * spec.width * spec.mlp_width
    per_token = 2 * ((passes + reference) * counts.matrices - spared + 4 * counts.adapters)
    per_token_attention = (4 + reference) * counts.attention_flops(tokens_and_depth(work)[1])
    per_term = 2 * (passes + 2 * reference) * counts.table
    per_row = (
        packed.total_length * (per_token + per_token_attention) + packed.total_slots * per_term
    )
    return work.rows_per_device * per_row


def _update_traffic(
    counts: Counts, work: Workload, layout: Layout, pod: Pod, packed: Packing
) -> list[Traffic]:
    spec, repeats, models = counts.spec, packed.micro_batches, 1 + work.has_reference
    calls, holders = repeats * spec.layers, parts(layout, "embed")
    unit = repeats * BFLOAT16 / layout.tensor
    # The backward pass gathers the policy's layers once more.
    weights = unit * ((models + 1) * counts.matrices + models * 2 * counts.table)
    weights += unit * 2 * counts.adapters
    gradients = unit * (counts.adapters or counts.matrices + 2 * counts.table)
    # Two sums a layer in each forward pass and in the backward pass, and one in between.
    sums = (2 * models + 3) * calls
    rows = work.rows_per_device * packed.total_length / repeats * BFLOAT16
    residuals = sums * rows * spec.width / layout.sequence
    exchanges = (models + 2) * calls  # each forward pass, the repeat, and the gradients
    keys = exchanges * rows * counts.keys_values / layout.tensor
    return [
        gather(pod, "all-gather weights", weights, holders, (models + 1) * calls),
        gather(pod, "reduce-scatter gradients", gradients, holders, calls),
        reduce(pod, "all-reduce activations", residuals, layout.tensor, sums),
        gather(pod, "all-gather keys and values", keys, layout.sequence, exchanges),
    ]


def reshard_cost(counts: Counts, copy: int, target: int, moves: bool, pod: Pod) -> Cost:
    """A bfloat16 `copy` of the weights becomes the `target` bytes that a device samples with.

    Between different layouts, every device receives every matrix and keeps its own part.
    """
    whole = BFLOAT16 * (counts.matrices + (2 - counts.spec.tied) * counts.table) * moves
    scratch = (copy + BFLOAT16 * counts.table) * moves
    traffic = gather(
        pod, "all-gather weights", whole, pod.devices // pod.slices, counts.spec.layers
    )
    copying = phase(pod, "reshard", 0, 3 * copy + whole, traffic)
    return Cost({"rollout_weights": target, "reshard_scratch": scratch}, [copying])
