import jax
import pytest

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.nn.spec import Rope
from reasonjax.sampler import Sampling, encode_prompts, generate
from reasonjax.sharding.layout import Layout
from tests import tiny
from tests.sampler.reference import assert_logprobs_match, with_end_ids

PROMPTS = [[1, 5, 6, 7, 8], [1, 9], [1, 4, 4, 4, 4, 4, 4, 4, 3]]
KEY = jax.random.key(0)


def tokens_of(groups):
    return [[one.tokens.tolist() for one in group] for group in groups]


def assert_matches_plain_forward(model, groups, temperature):
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            assert_logprobs_match(model, prompt, completion, temperature)


@pytest.mark.parametrize("limit", [1, 2, 16, 137])
def test_the_limit_gives_that_many_tokens_each_matching_a_plain_forward(limit):
    model = with_end_ids(tiny.model())
    groups = generate(model, PROMPTS, Sampling(limit), samples=2, key=KEY)
    assert {(len(one.tokens), one.stop_reason) for group in groups for one in group} == {
        (limit, "length")
    }
    assert_matches_plain_forward(model, groups, 1.0)


def test_windows_caps_and_extra_norms_match_a_plain_forward():
    features = {"window": 4, "windowed_layers": (0,), "window_rope": Rope(100.0), "qk_norm": True}
    caps = {"attention_cap": 2.0, "logit_cap": 3.0, "post_norms": True, "qkv_bias": True}
    model = with_end_ids(tiny.model(**features, **caps))
    groups = generate(model, PROMPTS, Sampling(16, 0.7), samples=2, key=KEY)
    assert_matches_plain_forward(model, groups, 0.7)


def test_every_end_id_finishes_a_sample():
    groups = generate(with_end_ids(tiny.model(), 2, 7), PROMPTS, Sampling(40), samples=8, key=KEY)
    ended = [one for group in groups for one in group if one.stop_reason == "end"]
    assert {one.tokens[-1] for one in ended} == {2, 7}
    assert not any({2, 7} & set(one.tokens[:-1]) for group in groups for one in group)


def test_a_stop_string_over_several_tokens_ends_the_sample():
    model = with_end_ids(tiny.model())
    free = generate(model, PROMPTS, Sampling(16), samples=2, key=KEY)[0][0]
    stop = model.tokenizer.decode(free.tokens[5:8])
    stopped = generate(model, PROMPTS, Sampling(16, stop=(stop,)), samples=2, key=KEY)[0][0]
    assert (stopped.stop_reason, stopped.text) == ("stop", free.text[: free.text.index(stop)])
    assert stopped.tokens.tolist() == free.tokens[:8].tolist()


def test_padding_words_are_never_drawn():
    model = tiny.model(tied=False)
    weights = model.params.weights
    weights["output"] = weights["output"].at[model.params.words :].multiply(100)
    groups = generate(model, PROMPTS, Sampling(16), samples=2, key=KEY)
    assert max(one.tokens.max() for group in groups for one in group) < model.params.words


def test_the_key_decides_the_samples_and_no_two_share_a_stream():
    def drawn(seed):
        model, key = with_end_ids(tiny.model()), jax.random.key(seed)
        groups = generate(model, PROMPTS[:1] * 3, Sampling(16), samples=2, key=key)
        return [tuple(one.tokens) for group in groups for one in group]

    assert drawn(0) == drawn(0)
    assert len(set(drawn(0) + drawn(1))) == 12


@pytest.mark.parametrize("rollout", [Layout(data=4, tensor=2), Layout(fsdp=4, sequence=2)], ids=str)
def test_another_rollout_layout_draws_the_same_samples(rollout):
    model = tiny.model(layout=Layout(fsdp=8), rollout=rollout)
    expected = generate(tiny.model(), PROMPTS, Sampling(16), samples=2, key=KEY)
    assert tokens_of(generate(model, PROMPTS, Sampling(16), samples=2, key=KEY)) == tokens_of(
        expected
    )


def test_an_over_long_prompt_is_refused_with_its_record_and_the_limit():
    problem = Problem("1" * 30, origin="sums.jsonl, line 7")
    with pytest.raises(UserError, match=r"sums\.jsonl, line 7: 32 prompt tokens.*context of 40"):
        encode_prompts(tiny.model(context=40), [problem], 16)
