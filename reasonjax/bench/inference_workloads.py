"""The settings and requests of `reasonjax bench inference`. Nothing here imports JAX."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from reasonjax.bench.lengths import sample_lengths
from reasonjax.config import require_at_least
from reasonjax.errors import unknown

WORKLOADS = ("uniform", "long-tailed", "shared-prefix")


@dataclass(frozen=True, kw_only=True)
class InferenceBench:
    """Time the inference engine on random weights and prompts, and compare with the roofline."""

    model: str = "small"
    """A card, a Hugging Face id or directory, or a run. Only its architecture is read."""
    workload: tuple[str, ...] = ()
    """uniform, long-tailed or shared-prefix; repeat the flag for more. By default, all."""
    requests: int = 320
    """Responses in each workload. All are queued at the start."""
    group_size: int = 8
    """In long-tailed, the responses that share a prompt."""
    prompt_tokens: int = 32
    """The length of every prompt, apart from the shared prefix."""
    prefix_tokens: int = 256
    """In shared-prefix, the tokens that precede every prompt."""
    mean_tokens: int = 48
    """The length of every response; in long-tailed, their mean."""
    max_tokens: int | None = None
    """In long-tailed, the limit on a response. By default, four times the mean."""
    layout: str | None = None
    """The rollout layout. By default, the one that training would sample with."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of the weights, matmuls and KV cache."""
    kernels: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """The implementation of paged attention."""
    json: bool = False
    """Print one JSON object instead of a table."""

    def __post_init__(self) -> None:
        require_at_least(self, requests=1, group_size=1, prompt_tokens=1, prefix_tokens=0)
        require_at_least(self, mean_tokens=1, max_tokens=self.mean_tokens)
        for name in set(self.workload) - set(WORKLOADS):
            raise unknown("workload", name, WORKLOADS)


class RequestSet(NamedTuple):
    """Request i generates `lengths[i]` tokens after `prompts[prompt_indices[i]]`."""

    prompts: np.ndarray  # [prompts, tokens]
    prefix_length: int  # the leading tokens that all prompts share
    prompt_indices: np.ndarray
    lengths: np.ndarray


def build_requests(name: str, settings: InferenceBench, vocab_size: int) -> RequestSet:
    """Return the workload `name`. It is the same on every host."""
    count, mean = settings.requests, settings.mean_tokens
    group_size, limit = 1, mean
    if name == "long-tailed":
        group_size, limit = settings.group_size, settings.max_tokens or 4 * mean
    prefix_length = settings.prefix_tokens if name == "shared-prefix" else 0
    prompt_indices = np.arange(count) // group_size
    shape = prompt_indices[-1] + 1, prefix_length + settings.prompt_tokens
    prompts = np.random.default_rng(0).integers(vocab_size, size=shape)
    prompts[:, :prefix_length] = prompts[0, :prefix_length]
    return RequestSet(prompts, prefix_length, prompt_indices, sample_lengths(count, mean, limit))
