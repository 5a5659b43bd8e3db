import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.errors import UserError
from reasonjax.text.tokenizer import load_tokenizer, train_tokenizer

SUMS = [f"{a} + {a * 7 % 90}\ncarry 1,  write 2\r\n\t#### {a * 3}" for a in range(200)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "<turn>{{ m.role }}:{% generation %}{{ m.content }}<stop>{% endgeneration %}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
BOS, EOS, STOP, TURN, THINK, UNTHINK = range(256, 262)
MARKERS = ["<bos>", "<eos>", "<stop>", "<turn>", "<think>", "</think>"]
HOSTILE = st.lists(st.sampled_from([*MARKERS, "<", ">", "<st", "op>", " ", "\n", "é", "a"]))


def write_chat_model(folder, template=TEMPLATE, **files):
    """A tokenizer.json with an id for each byte. Its turn markers are not flagged special."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(MARKERS[:2])
    model.add_tokens(MARKERS[2:])
    model.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", BOS)]
    )
    model.enable_truncation(4)
    model.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<bos>"}, "eos_token": "<eos>", "chat_template": template}
    for name, table in (files | {"tokenizer_config": settings}).items():
        (folder / f"{name}.json").write_text(json.dumps(table))
    return folder


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return load_tokenizer(write_chat_model(tmp_path_factory.mktemp("chat")))


@pytest.fixture(scope="module")
def small():
    return train_tokenizer(SUMS, 64)


@pytest.fixture(scope="module")
def roomy():
    return train_tokenizer([*SUMS, "".join(map(chr, range(0x4E00, 0x5200)))], 512)


def markers(ids):
    return [index for index in ids if index >= 256]


def test_a_chat_prompt_follows_the_template_with_one_bos(chat):
    expected = [BOS, TURN, *chat.encode("user:hi"), STOP, TURN, *chat.encode("assistant:")]
    assert chat.prompt("hi") == chat.prompt([{"role": "user", "content": "hi"}]) == expected
    assert chat.encode("hi") == [ord("h") - 33, ord("i") - 33]


def test_a_raw_prompt_has_one_bos(tmp_path):
    raw = load_tokenizer(write_chat_model(tmp_path, template=None))
    assert raw.prompt("<bos>hi") == [BOS, *raw.encode("<bos>hi")]
    assert markers(raw.prompt("<bos>hi")) == [BOS]
    assert raw.response("a") == [*raw.encode("a"), EOS]


@given(HOSTILE.map("".join))
def test_spelled_control_tokens_stay_text(chat, text):
    assert markers(chat.encode(text)) == []
    assert chat.decode(chat.encode(text)) == text
    ids = chat.prompt([{"role": text, "content": text}])
    assert markers(ids) == [BOS, TURN, STOP, TURN]
    assert chat.decode(ids) == f"<bos><turn>{text}:{text}<turn>assistant:"


def test_a_reply_keeps_think_markers_and_ends_its_turn(chat):
    text = "<think>a<stop><turn></think>b"
    ids = chat.response(text)
    assert markers(ids) == [THINK, UNTHINK, STOP]
    assert chat.decode(np.array(ids)) == text
    history = chat.prompt(
        [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
    )
    assert history[: len(chat.prompt("?") + ids)] == chat.prompt("?") + ids


def test_a_thought_that_the_prompt_opens_is_not_opened_twice(tmp_path):
    template = TEMPLATE.replace("<turn>assistant:", "<turn>assistant:<think>")
    thinker = load_tokenizer(write_chat_model(tmp_path, template))
    ids = thinker.prompt("?") + thinker.response("<think>\na</think>b")
    assert markers(ids)[-3:] == [THINK, UNTHINK, STOP] and ids.count(THINK) == 1


def test_every_end_id_counts_and_survives_saving(tmp_path):
    files = {"generation_config": {"eos_token_id": [7, 8]}, "config": {"eos_token_id": 9}}
    first = load_tokenizer(write_chat_model(tmp_path, **files))
    first.save(tmp_path / "saved")
    again = load_tokenizer(tmp_path / "saved")
    assert first.end_ids == again.end_ids == (STOP, EOS, 7, 8, 9)
    assert again.prompt("hi <stop>") == first.prompt("hi <stop>")
    assert again.decode([7, 8, 9, EOS, STOP]) == ""


def test_a_tokenizer_too_large_for_its_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="262 words, and the model only 100"):
        load_tokenizer(write_chat_model(tmp_path, config={"vocab_size": 100}))


def test_special_tokens_past_the_embedding_are_left_out(tmp_path):
    write_chat_model(tmp_path, config={"vocab_size": 262})
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {"262": {"content": "<image>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert saved.words == len(saved.token_bytes()) == 262
    assert markers(saved.encode("<image>")) == []


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "system", "content": "x"}], r"\(system\): No system role"),
        ([{"role": "user", "content": ["x"]}], "role and content, as text"),
        ([{"content": "x"}], "role and content, as text"),
        ([], "at least one message"),
        ("half an emoji \ud83d", "not valid Unicode"),
    ],
)
def test_a_bad_conversation_is_explained(chat, prompt, message):
    with pytest.raises(UserError, match=message):
        chat.prompt(prompt)


@pytest.mark.parametrize(
    ("template", "message"),
    [("{% if %}", "Line 1"), ("{{ messages.__class__.__mro__ }}", "unsafe")],
)
def test_a_broken_or_unsafe_template_is_refused(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(write_chat_model(tmp_path, template))


def test_template_syntax_in_a_message_stays_text(chat):
    assert "{{ 1 + 1 }}" in chat.decode(chat.prompt("{{ 1 + 1 }}"))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_missing_or_damaged_file_is_named(tmp_path, name):
    with pytest.raises(UserError, match="has neither"):
        load_tokenizer(tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match=f"{name} is damaged"):
        load_tokenizer(tmp_path)


def test_training_is_quiet_and_repeatable(small, capfd):
    assert train_tokenizer(iter(SUMS), 64).token_bytes() == small.token_bytes()
    assert capfd.readouterr() == ("", "")
    assert train_tokenizer(SUMS, 28).words == 28


def test_trained_pieces_keep_digits_apart(small):
    pieces = [small.token_bytes()[index] for index in small.encode("carry 120\n\n")]
    assert pieces == [b"carry", b" ", b"1", b"2", b"0", b"\n", b"\n"]
    assert small.prompt("1 + 2") == [1, *small.encode("1 + 2\n")]
    assert small.response("3") == [*small.encode("3"), 2] and small.end_ids == (2,)


@given(st.text(sorted(set("".join(SUMS)))))
def test_a_trained_tokenizer_keeps_white_space(small, text):
    assert small.decode(small.encode(text)) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁\ufdd0")))
def test_a_roomy_tokenizer_spells_anything(roomy, text):
    text += "<s></s><unk><0x41>"
    ids = roomy.encode(text)
    assert b"".join(roomy.token_bytes()[index] for index in ids) == text.encode()
    assert roomy.words <= 512 and min(ids) > 2


def test_an_unseen_character_is_named(small):
    with pytest.raises(UserError, match="has no 'é'"):
        small.prompt("1 + é")


def test_awkward_training_text_is_all_learned():
    texts = ["<s>", "ab" * 40_000 + "z", "^]\\-"]
    trained = train_tokenizer(texts, 32)
    assert [trained.decode(trained.encode(text)) for text in texts] == texts


@pytest.mark.parametrize(("texts", "message"), [(SUMS, "too many"), ([], "no text")])
def test_impossible_training_is_refused(texts, message):
    with pytest.raises(UserError, match=message):
        train_tokenizer(texts, 10)


def test_a_trained_tokenizer_survives_saving(small, tmp_path):
    small.save(tmp_path)
    again = load_tokenizer(tmp_path)
    assert (again.prompt(SUMS[5]), again.end_ids) == (small.prompt(SUMS[5]), small.end_ids)


def test_both_forms_of_a_real_vocabulary_agree(public_data, tmp_path):
    folder = public_data / "model_configs/mistral-7b-instruct-v0.2"
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copy(folder / name, tmp_path)
    pieces, table = load_tokenizer(tmp_path), load_tokenizer(folder)
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert pieces.token_bytes() == table.token_bytes()
    for text in ("What is  12 + 3?\n", "a</s><s>[INST] b", " 🦩 naïve"):
        assert pieces.encode(text) == table.encode(text) == reference.encode(text)
        assert table.decode(table.encode(text)) == text
        roles = ("user", "assistant", "user")
        conversation = [{"role": role, "content": text} for role in roles]
        assert pieces.prompt(conversation) == table.prompt(conversation)
        assert pieces.response(text) == table.response(text)


def test_tokenizers_and_cards_need_no_jax():
    code = "import sys, reasonjax.hub as h; h.locate('qwen3-8b'); sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
