import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.errors import UserError
from reasonjax.model import add_lora
from reasonjax.sampler import Sampling, generate
from reasonjax.sampler.complete import reply_to
from reasonjax.sampler.stops import STOPPED, line_automaton
from reasonjax.sampler.thinking import parts_of
from reasonjax.text.markers import MARKERS, split_thought
from reasonjax.text.tokenizer import load_tokenizer
from reasonjax.words import with_markers
from tests import scripted, tiny
from tests.text.test_tokenizer import TEMPLATE, write_chat_model


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("4", ("", "4")),
        ("<think>\n2+2\n</think>\n\n4", ("2+2", "4")),
        ("<<think>>2+2\n<</think>>#### 4", ("2+2", "#### 4")),
        ("2+2</think>4", ("2+2", "4")),
        ("<think>2+2", ("2+2", "")),
        ("<think>a</think>3<think>b", ("a\n3b", "")),
    ],
)
def test_a_reply_splits_into_thinking_and_answer(text, parts):
    assert split_thought(text) == parts


@pytest.mark.parametrize(
    ("budget", "minimum"),
    [
        (0, 0),
        (1, 0),
        (12, 0),
        *(pytest.param(*one, marks=pytest.mark.slow) for one in [(12, 12), (None, 7)]),
    ],
)
def test_the_budget_holds_on_every_sample_and_leaves_an_answer(budget, minimum):
    model = with_markers(tiny.model())
    sampling = Sampling(9, think_budget=budget, think_minimum=minimum)
    [group] = generate(model, [[1, 5, 6]], sampling, samples=64, key=jax.random.key(0))
    opener, closer = map(model.tokenizer.token, ("<<think>>", "<</think>>"))
    for one in group:
        tokens = one.tokens.tolist()
        end = tokens.index(closer)
        forced_line_end = end - 1 - one.thought_tokens
        assert tokens[0] == opener and one.given[0] and forced_line_end in (0, 1)
        assert minimum <= one.thought_tokens <= sampling.thought_limit
        assert 1 <= len(tokens) - end - 1 <= 9 and not one.given[end + 1 :].any()
        assert np.array_equal(one.logprobs == 0, one.given)


@pytest.fixture(scope="module")
def qwen_like(tmp_path_factory):
    return load_tokenizer(write_chat_model(tmp_path_factory.mktemp("qwen")))


def play(tokenizer, sampling, *pieces):
    model = dataclasses.replace(tiny.model(), tokenizer=tokenizer)
    return scripted.play(reply_to(model, [1], sampling), tokenizer, pieces)


def test_a_thought_is_opened_cut_and_closed_with_qwens_markers(qwen_like):
    sampling = Sampling(9, think_budget=4)
    one = play(qwen_like, sampling, "abcdefg", "42$")
    assert one.text == "<think>\nabcd\n</think>\n\n42"
    assert qwen_like.decode(one.tokens[~one.given].tolist()) == "abcd42"
    assert parts_of(qwen_like, one.text, sampling) == ("abcd", "42")


def test_a_model_with_both_kinds_of_marker_escapes_by_neither(qwen_like):
    one = play(
        qwen_like.with_words(MARKERS), Sampling(9, think_budget=5), "a<</think>>", "4<<think>>b"
    )
    assert one.text == "<think>\na<</think>>4" and one.thought_tokens == 1


def test_under_an_adapter_a_new_marker_can_be_the_likeliest_word(qwen_like):
    base = tiny.model(vocab_size=320, width=256)
    base = dataclasses.replace(base, tokenizer=qwen_like)
    model = with_markers(add_lora(base, 2, 4, jax.random.key(0)))
    table, ids = np.asarray(model.params.output_matrix), list(map(model.tokenizer.token, MARKERS))
    assert (table[ids] @ table.T).argmax(axis=1).tolist() == ids


def test_a_template_that_opens_the_thought_is_not_opened_twice(tmp_path):
    template = TEMPLATE.replace("assistant:{% endif", "assistant:<think>\n{% endif")
    tokenizer = load_tokenizer(write_chat_model(tmp_path, template))
    assert play(tokenizer, Sampling(9, think_budget=0), "42$").text == "</think>\n\n42"
    assert parts_of(tokenizer, "never closed", Sampling()) == ("never closed", "")


def test_a_short_thought_is_made_to_go_on_whether_it_closes_or_ends(qwen_like):
    sampling = Sampling(9, think_budget=30, think_minimum=12)
    one = play(qwen_like, sampling, "a</think>", "b$", "cde</think>", "4<think>again")
    assert one.text == "<think>\naWaitbWaitcde</think>4" and one.thought_tokens == 13


def test_a_model_without_markers_thinks_until_its_answer():
    sampling = Sampling(5, think_budget=3)
    one = play(tiny.tokenizer(), sampling, "1+2=3", " 3$")
    assert parts_of(tiny.tokenizer(), one.text, sampling) == ("1+2", "#### 3")


def test_a_minimum_above_the_budget_is_refused():
    with pytest.raises(UserError, match="think-budget is 3"):
        Sampling(think_budget=3, think_minimum=4)


@given(st.text(" \nab", max_size=12))
def test_a_step_ends_with_its_first_line_that_is_not_blank(text):
    tokenizer, state = tiny.tokenizer(), 0
    for count, token in enumerate(tokens := tokenizer.encode(text), 1):
        state = line_automaton(tokenizer)[state, token]
        assert (state == STOPPED) == ("\n" in tokenizer.decode(tokens[:count]).lstrip())
        if state == STOPPED:
            break
