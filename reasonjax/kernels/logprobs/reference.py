"""The plain version, which holds all the logits and leaves gradients to autodiff."""

import jax
import jax.numpy as jnp
from jax import Array

from reasonjax.kernels.logprobs.softmax import Factors, Options, Summary


def summarise(models: list[Factors], targets: Array, words: int, options: Options) -> Summary:
    """The summary over the first `words` words, for hidden states of [rows, slots, width]."""

    def softmax(hidden: Array, head: Array) -> tuple[Array, Array, Array]:
        logits = jnp.einsum("rsd,vd->rsv", hidden, head[:words], preferred_element_type="float32")
        if options.cap is not None:
            logits = options.cap * jnp.tanh(logits / options.cap)
        logits /= options.temperature
        normaliser = jax.nn.logsumexp(logits, -1)
        picked = jnp.take_along_axis(logits, targets[..., None], -1, mode="clip")[..., 0]
        return normaliser, picked, logits - normaliser[..., None]

    normaliser, picked, logp = softmax(*models[0])
    entropy = -(jnp.exp(logp) * logp).sum(-1)
    if len(models) == 1:
        return Summary(normaliser, picked, entropy)
    ref_normaliser, ref_picked, logq = softmax(*models[1])
    kl = (jnp.exp(logp) * (logp - logq)).sum(-1)
    return Summary(normaliser, picked, entropy, ref_normaliser, ref_picked, kl)
