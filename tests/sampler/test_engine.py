import dataclasses

import numpy as np
import pytest

from reasonjax.errors import UserError
from reasonjax.nn.params import Compute
from reasonjax.nn.spec import Rope
from reasonjax.sampler import EngineConfig, InferenceEngine, Sampling
from reasonjax.sampler.engine import create_engine
from reasonjax.sampler.stats import collect_engine_stats
from reasonjax.sharding.layout import Layout
from tests import tiny
from tests.sampler import reference

FEATURES = {"window": 9, "windowed_layers": (0,), "window_rope": Rope(100.0), "attention_cap": 2.0}
STEM = np.random.default_rng(0).integers(3, 20, 70).tolist()
REQUESTS = [
    (STEM, Sampling(40)),
    (STEM[:1], Sampling(1)),
    ([*STEM[:38], 4, 4, 4], Sampling(30, 0.7, top_k=5)),
    (STEM[:33], Sampling(25, 0)),
    (STEM[5:12], Sampling(45, 1.3, top_p=0.8)),
]
SMALL = EngineConfig(
    page_size=5,
    decode_batch_sizes=(4,),
    prefill_chunk_sizes=(16,),
    decode_tile_size=2,
    prefill_tile_size=8,
    separate_private_reads=True,
    steps_per_dispatch=7,
    copies_per_dispatch=2,
    max_page_count=26,
)


def run_to_end(engine):
    completions = {}
    while engine.has_unfinished_requests:
        for output in engine.run_step():
            completions[output.request_id, output.sample_index] = output.completion
    return completions


@pytest.fixture(scope="module")
def model():
    return reference.with_end_ids(tiny.model(**FEATURES))


@pytest.fixture(scope="module")
def expected_tokens(model):
    return {
        (index, member): reference.sample_without_cache(model, prompt, sampling, index, member)
        for index, (prompt, sampling) in enumerate(REQUESTS)
        for member in range(2)
    }


def slow_case(name, config=None, **model_options):
    return pytest.param(config, model_options, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("config", "model_options"),
    [
        pytest.param(None, {}, id="default"),
        pytest.param(SMALL, {}, id="preempted"),
        pytest.param(
            dataclasses.replace(SMALL, page_size=16, fuse_layers=False, max_page_count=None),
            {},
            id="layer by layer",
        ),
        slow_case("preempted on replicas", SMALL, layout=Layout(data=2, tensor=2)),
        slow_case(
            "layers on a mesh",
            dataclasses.replace(SMALL, fuse_layers=False),
            layout=Layout(fsdp=2, tensor=2),
        ),
        slow_case("pallas", compute=Compute(kernels="pallas")),
        slow_case("reference", SMALL, compute=Compute(kernels="reference")),
    ],
)
def test_tokens_and_logprobs_are_those_of_a_cache_free_forward_pass(
    config, model_options, model, expected_tokens
):
    engine = InferenceEngine(
        reference.with_end_ids(tiny.model(**FEATURES, **model_options)), config
    )
    for index, (prompt, sampling) in enumerate(REQUESTS):
        engine.add_request(prompt, sampling, seed=index, sample_count=2)
    with collect_engine_stats() as stats:
        completions = run_to_end(engine)
    assert {key: one.tokens.tolist() for key, one in completions.items()} == expected_tokens
    for (index, _), completion in completions.items():
        prompt, sampling = REQUESTS[index]
        reference.assert_logprobs_match(model, prompt, completion, sampling.temperature)
    assert (stats.preemptions > 0) == bool(config and config.max_page_count)


def test_a_request_gives_the_same_tokens_alone_and_when_it_arrives_late(model, expected_tokens):
    engine, streamed = InferenceEngine(model, SMALL), []
    engine.add_request(*REQUESTS[4], seed=4)
    engine.run_step()
    late_id = engine.add_request(*REQUESTS[2], seed=2)
    while engine.has_unfinished_requests:
        streamed += [one.new_tokens for one in engine.run_step(1) if one.request_id == late_id]
    assert streamed == [[token] for token in expected_tokens[2, 0]]
    alone_id = engine.add_request(*REQUESTS[0], seed=0)
    assert run_to_end(engine)[alone_id, 0].tokens.tolist() == expected_tokens[0, 0]


def test_new_weights_apply_to_running_requests_and_drop_cached_prefixes(model):
    engine, updated = InferenceEngine(model, SMALL), tiny.model(seed=1, **FEATURES)
    engine.add_request(STEM[:20], Sampling(16))
    [before] = engine.run_step()
    engine.update_weights(updated.params, policy_version=3)
    [after] = engine.run_step()
    assert (before.policy_version, after.policy_version) == (0, 3)
    engine.add_request(STEM[:20], Sampling(4))
    completions = run_to_end(engine)
    reference.assert_logprobs_match(updated, STEM[:20], completions[1, 0])
    straddling, split = completions[0, 0], len(before.new_tokens)
    old, new = (
        reference.compute_logprobs(weights, STEM[:20], straddling.tokens)[
            range(16), straddling.tokens
        ]
        for weights in (model, updated)
    )
    np.testing.assert_allclose(straddling.logprobs, [*old[:split], *new[split:]], atol=1e-4)


def test_slots_stay_occupied_while_requests_are_queued():
    """An end token finishes each response, so the engine cannot foresee the lengths."""
    engine = create_engine(tiny.model(), 16)
    for index in range(20):
        engine.add_request(STEM[: 1 + 3 * index], Sampling(600), seed=index, sample_count=4)
    with collect_engine_stats() as stats:
        lengths = [len(one.tokens) for one in run_to_end(engine).values()]
    assert max(lengths) > 4 * np.mean(lengths) and sum(lengths) == stats.generated_tokens
    assert stats.saturated_tokens > sum(lengths) / 2 and stats.saturated_slot_utilization >= 0.9


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ([], Sampling(4), "needs a prompt"),
        ([1] * 2040, Sampling(9), "context of 2,048"),
        ([1, 32], Sampling(4), "outside 0 to 31"),
        ([1] * 100, Sampling(26), "KV cache of 125 tokens"),
        ([1], Sampling(4, think_budget=4), "thinking budget"),
    ],
)
def test_a_request_that_cannot_run_is_refused(model, prompt, sampling, message):
    engine = InferenceEngine(model, SMALL)
    with pytest.raises(UserError, match=message):
        engine.add_request(prompt, sampling)
    assert not engine.has_unfinished_requests


@pytest.mark.parametrize("field", [{"page_size": 0}, {"decode_batch_sizes": (8, 4)}])
def test_an_invalid_config_names_its_field(field):
    with pytest.raises(UserError, match=next(iter(field))):
        EngineConfig(**field)


def test_one_request_may_exceed_the_engines_share_of_memory(model, expected_tokens):
    config = dataclasses.replace(SMALL, max_page_count=None, memory_share=1e-9)
    engine = InferenceEngine(model, config)
    engine.add_request(*REQUESTS[0], seed=0)
    assert run_to_end(engine)[0, 0].tokens.tolist() == expected_tokens[0, 0]


@pytest.mark.parametrize("positions", [[], [2, 1], [1, 1], [-1], [5]])
def test_invalid_state_positions_are_refused(model, positions):
    with pytest.raises(UserError, match="must ascend from 0 to at most 4"):
        InferenceEngine(model, SMALL).compute_hidden_states([STEM[:5]], [positions])
