"""Cache-free references for the engine's tests."""

import copy
import dataclasses

import jax
import numpy as np

from reasonjax.nn.transformer import logits


def with_end_ids(model, *end_ids):
    tokenizer = copy.copy(model.tokenizer)
    tokenizer.end_ids = end_ids
    return dataclasses.replace(model, tokenizer=tokenizer)


def compute_logprobs(model, prompt, tokens, temperature=1.0):
    """Return the log-probs `[tokens, vocabulary]` from which each of `tokens` was drawn."""
    row = np.zeros((1, 192), np.int32)
    row[0, : len(prompt) + len(tokens)] = [*prompt, *tokens]
    scaled = np.asarray(logits(model.params, row), np.float64)[0] / (temperature or 1)
    logprobs = scaled - np.logaddexp.reduce(scaled, axis=-1, keepdims=True)
    return logprobs[len(prompt) - 1 :][: len(tokens)]


def assert_logprobs_match(model, prompt, completion, temperature=1.0):
    expected = compute_logprobs(model, prompt, completion.tokens, temperature)
    chosen = expected[np.arange(len(expected)), completion.tokens]
    np.testing.assert_allclose(completion.logprobs, chosen, atol=1e-4)


def sample_without_cache(model, prompt, sampling, seed, sample_index=0):
    """Generate by a whole forward pass for each token, with filters by sorting."""
    key, tokens = jax.random.fold_in(jax.random.key(seed), sample_index), []
    while len(tokens) < sampling.max_tokens and not set(tokens) & set(model.tokenizer.end_ids):
        logprobs = compute_logprobs(model, prompt, [*tokens, 0], sampling.temperature)[-1]
        kept = np.argsort(-logprobs)[: sampling.top_k or None]
        shares = np.exp(logprobs[kept]) / np.exp(logprobs[kept]).sum()
        kept = kept[np.cumsum(shares) - shares < sampling.top_p]
        noise = np.asarray(jax.random.gumbel(jax.random.fold_in(key, len(tokens)), logprobs.shape))
        scores = logprobs + noise * (sampling.temperature > 0)
        tokens.append(int(kept[scores[kept].argmax()]))
    return tokens
