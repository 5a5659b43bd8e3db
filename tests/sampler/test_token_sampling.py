import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.sampler.inputs import SamplingMetadata
from reasonjax.sampler.token_sampling import find_mass_threshold, sample_tokens

find_threshold = jax.jit(find_mass_threshold)


@given(st.integers(0, 1000), st.sampled_from([(0, 0.8), (5, 1.0), (7, 0.5), (1, 1.0), (99, 1.0)]))
def test_top_k_and_top_p_keep_what_sorting_keeps(seed, limits):
    (top_k, top_p), logits = limits, 3 * np.random.default_rng(seed).standard_normal(40)
    mass = np.exp(logits - logits.max()).astype(np.float32)
    order = np.argsort(-mass)[: top_k or None]
    shares = mass[order].astype(float) / mass[order].sum(dtype=float)
    expected = order if top_p == 1 else order[np.cumsum(shares) - shares < top_p]
    assert set(np.flatnonzero(mass >= find_threshold(mass, top_k, top_p))) == set(expected)


@pytest.mark.parametrize(("vocab_size", "top_k"), [(50, 0), (300, 0), (300, 40)])
def test_draws_follow_the_tempered_distribution(vocab_size, top_k):
    logits, draws = np.random.default_rng(0).standard_normal(vocab_size).astype(np.float32), 40_000
    probabilities = np.exp(logits / 1.5) / np.exp(logits / 1.5).sum()
    kept = np.argsort(-logits)[: top_k or None]
    expected = draws * probabilities[kept] / probabilities[kept].sum()
    rows, keys = np.tile(logits, (draws, 1)), jax.random.split(jax.random.key(0), draws)
    tokens, logprobs = jax.jit(sample_tokens)(rows, keys, SamplingMetadata(1.5, top_k, 1.0))
    counts = np.bincount(tokens, minlength=vocab_size)[kept]
    assert counts.sum() == draws
    assert np.sum((counts - expected) ** 2 / expected) < len(kept) + 4 * np.sqrt(2 * len(kept))
    np.testing.assert_allclose(logprobs, np.log(probabilities[tokens]), atol=1e-5)


def test_a_greedy_row_takes_the_largest_logit_of_any_block():
    logits = np.random.default_rng(0).standard_normal((8, 300)).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 8)
    tokens, logprobs = jax.jit(sample_tokens)(logits, keys, SamplingMetadata(0.0, 0, 1.0))
    assert tokens.tolist() == logits.argmax(-1).tolist()
    np.testing.assert_allclose(logprobs, logits.max(-1) - np.log(np.exp(logits).sum(-1)), atol=1e-5)
