import jax
import numpy as np
import pytest

from reasonjax.batch import Rows
from reasonjax.nn.transformer import trunk
from reasonjax.sampler import Sampling, config
from reasonjax.sampler.coroutines import run_coroutines
from reasonjax.sampler.prefixes import PrefixCache
from reasonjax.sampler.scripts import Draw
from reasonjax.sampler.stats import collect_engine_stats
from reasonjax.sharding.layout import Layout
from tests import tiny
from tests.sampler import reference

STEM = tuple(np.random.default_rng(0).integers(3, 20, 90).tolist())


def sample_in_pieces(model, engine=None, rounds=3):
    """Sample, append a given token to every other sequence, and continue."""

    def extend(tokens, index):
        pieces = []
        for _ in range(rounds):
            piece = yield Draw(tokens, Sampling(8), 8 - index % 3)
            pieces.append((tokens, piece))
            tokens = (*tokens, *piece.tokens.tolist(), *[7] * (index % 2))
        return pieces

    coroutines = map(extend, [STEM[:5], STEM, STEM[:70]] * 2, range(6))
    results = run_coroutines(model, list(coroutines), jax.random.key(0), engine)
    return [piece for pieces in results for piece in pieces]


def test_continuing_from_the_cache_matches_a_plain_forward_and_prefills_only_new_tokens():
    model = tiny.model()
    with collect_engine_stats() as stats:
        pieces = sample_in_pieces(model, PrefixCache(model))
    for prompt, piece in pieces:
        reference.assert_logprobs_match(model, prompt, piece)
    # The stem once, and 4 tokens that were prefilled before it. Then, for each given token, the
    # sampled one before it, and up to 3 more where a page holds too few to be worth copying.
    assert 89 + 4 + 6 <= stats.prefill_tokens <= 89 + 4 + 6 * 4


def test_hidden_states_match_a_plain_forward_and_known_steps_are_not_read_again():
    model = tiny.model()
    cache, branch = PrefixCache(model), (*STEM[:50], 3, 3, 3, 3)
    calls = [([STEM[:50]], [[9, 49]]), ([STEM, branch, STEM[:10]], [[9, 49, 89], [49, 53], [9]])]
    for (sequences, positions), new_token_count in zip(calls, (50, 40 + 4), strict=True):
        with collect_engine_stats() as stats:
            states = cache.compute_hidden_states(sequences, positions)
        assert stats.prefill_tokens == new_token_count
        for tokens, indices, actual in zip(sequences, positions, states, strict=True):
            row, position = np.array([[*tokens, *[0] * 96][:96]]), np.arange(96)[None]
            expected, _ = jax.jit(trunk)(model.params, Rows(row, position, np.full_like(row, 96)))
            np.testing.assert_allclose(actual, np.asarray(expected)[0, indices], atol=1e-4)


def test_an_exception_leaves_the_cache_usable():
    def fail():
        yield Draw(STEM, Sampling(1), 1)
        raise KeyError("stopped")

    def keep_running():
        yield Draw(STEM, Sampling(99), 99)

    model = reference.with_end_ids(tiny.model())
    cache = PrefixCache(model)
    with pytest.raises(KeyError):
        run_coroutines(model, [keep_running(), fail()], jax.random.key(0), cache)
    for prompt, piece in sample_in_pieces(model, cache, rounds=1):
        reference.assert_logprobs_match(model, prompt, piece)


@pytest.mark.slow
def test_a_pool_that_grows_keeps_its_pages(monkeypatch):
    monkeypatch.setattr(config, "_MIN_POOL_TOKENS", 1)
    monkeypatch.setattr(config, "_PROMPT_TOKENS_PER_SLOT", 1)
    model = tiny.model()
    with collect_engine_stats() as stats:
        pieces = sample_in_pieces(model, PrefixCache(model), rounds=5)
    for prompt, piece in pieces:
        reference.assert_logprobs_match(model, prompt, piece)
    assert stats.prefill_tokens < 2 * len(STEM)


@pytest.mark.slow
def test_a_sharded_cache_gives_the_samples_of_one_device():
    model = tiny.model(layout=Layout(fsdp=8), rollout=Layout(data=4, tensor=2))
    sharded, plain = sample_in_pieces(model, PrefixCache(model)), sample_in_pieces(tiny.model())
    assert [one.tokens.tolist() for _, one in sharded] == [one.tokens.tolist() for _, one in plain]
