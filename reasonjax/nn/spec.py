"""An architecture as a value. Model families differ only in these fields."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding.

    `linear` divides every frequency by `factor`. `llama3` divides only the slow ones, blending
    between wavelengths of `original_context / high_frequency` and `.../ low_frequency`.
    """

    base: float = 10_000.0
    scaling: Literal["none", "linear", "llama3"] = "none"
    factor: float = 1.0
    low_frequency: float = 1.0
    high_frequency: float = 4.0
    original_context: int = 8192


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only transformer with RMS norms, grouped-query attention and a gated MLP."""

    vocab_size: int  # rows of the embedding, which may exceed the tokenizer's words
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    context: int
    family: str = "llama"  # the `model_type` that an export declares; the model never reads it
    tied: bool = True  # the embedding is also the output matrix
    activation: Literal["silu", "gelu_tanh"] = "silu"
    norm_epsilon: float = 1e-5
    norm_offset: float = 0.0  # norms scale by `norm_offset + weight`
    post_norms: bool = False  # norms on the outputs of attention and the MLP
    qk_norm: bool = False
    qkv_bias: bool = False
    scale_embedding: bool = False  # by the square root of the width
    attention_scale: float | None = None  # default: head_dim ** -0.5
    attention_cap: float | None = None
    logit_cap: float | None = None
    rope: Rope = Rope()
    window: int | None = None  # a windowed layer sees this many positions, its own included
    windowed_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None  # for windowed layers, where it differs from `rope`

    @property
    def score_scale(self) -> float:
        """What attention multiplies its scores by."""
        return self.attention_scale or self.head_dim**-0.5
