"""A model's parameters, bytes and operations, counted from its declared weights."""

import math

import jax

from reasonjax.bench.lengths import get_step_lengths
from reasonjax.bench.shapes import parts
from reasonjax.bench.workload import Workload
from reasonjax.nn.params import MATRICES, Tree, count, declare, declare_lora
from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.layout import Layout

FLOAT32, BFLOAT16 = 4, 2


class Counts:
    """Sizes in numbers, not bytes. A product costs two operations for each number of a matrix."""

    def __init__(self, spec: ModelSpec, lora_rank: int) -> None:
        self.spec, self.declared = spec, declare(spec)
        self.declared_lora = declare_lora(spec, lora_rank) if lora_rank else {}
        self.matrices = count([self.declared["layers"][name] for name in MATRICES])
        self.parameters = count(self.declared)
        self.adapters = count(self.declared_lora)
        self.table = spec.vocab_size * spec.width  # the embedding, or the output matrix
        self.keys_values = 2 * spec.kv_heads * spec.head_dim  # of one token in one layer

    def count_visible_keys(self, keys: float) -> float:
        """Return the keys that one token attends to in all layers, if `keys` tokens precede it."""
        spec = self.spec
        skipped = max(keys - spec.window, 0) if spec.window else 0
        return spec.layers * keys - len(spec.windowed_layers) * skipped

    def attention_flops(self, keys: float) -> float:
        """One token's scores and weighted sums, in all layers, if `keys` tokens precede it."""
        return 4 * self.spec.heads * self.spec.head_dim * self.count_visible_keys(keys)


def held_bytes(declared: Tree, layout: Layout, matrix_bytes: int = FLOAT32) -> int:
    """One device's share. Vectors, such as a norm's scale, are always float32."""
    return sum(
        math.prod(weight.shape)
        // math.prod(parts(layout, axis) for axis in weight.axes)
        * (matrix_bytes if "embed" in weight.axes else FLOAT32)
        for weight in jax.tree.leaves(declared)
    )


def tokens_and_depth(work: Workload) -> tuple[int, float]:
    """The distinct tokens of a step, with each prompt once, and how many each sees on average."""
    prompts = work.prompts_per_step * work.prompt_tokens
    answers, lengths = work.samples * (work.mean_length - 1), get_step_lengths(work)
    seen = work.samples * float(((lengths - 1) * (work.prompt_tokens + lengths / 2)).mean())
    seen += prompts * work.prompt_tokens / 2
    return prompts + answers, seen / (prompts + answers)


def model_flops(counts: Counts, work: Workload) -> float:
    """The operations that a step cannot do without: no padding, and nothing recomputed.

    Sampling and the reference each cost one forward pass. Training costs three, less the
    gradients of frozen matrices.
    """
    tokens, depth = tokens_and_depth(work)
    products = 2 * (tokens * counts.matrices + work.answer_tokens * counts.table)
    attention = tokens * counts.attention_flops(depth)
    passes = 3 + work.rollout + work.has_reference
    frozen = products if work.lora_rank else 0
    return passes * (products + attention) - frozen + 6 * tokens * counts.adapters
