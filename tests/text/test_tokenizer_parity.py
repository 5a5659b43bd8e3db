"""Token ids against transformers'."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers

from reasonjax.hub import locate
from reasonjax.sampler import Sampling
from reasonjax.sampler.complete import reply_to
from reasonjax.text.tokenizer import load_tokenizer, train_tokenizer
from tests import scripted, tiny

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["What is 12 + 30?", " Two  spaces,\ttab and\n\nlines \n", "naïve 数学 🦩 {{ x }} <b>"]


def conversations(system):
    for text in TEXTS:
        user = {"role": "user", "content": text}
        yield [user]
        yield [user, {"role": "assistant", "content": f"<think>\nhm\n</think>\n\n{text}"}, user]
        if system:
            yield [{"role": "system", "content": "Be brief."}, user]


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def chat_ids(theirs, messages, open_reply=True):
    return theirs.apply_chat_template(messages, add_generation_prompt=open_reply)["input_ids"]


def with_stand_in_vocabulary(source, folder):
    """A real template and its added tokens, over a small vocabulary built the way Qwen's is."""
    from transformers import Qwen2Tokenizer

    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    pipeline = Qwen2Tokenizer().backend_tokenizer
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(model, stage, getattr(pipeline, stage))
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator([*TEXTS, json.dumps(settings)], trainer)
    added = list(settings["added_tokens_decoder"].values())
    settings["added_tokens_decoder"] = dict(enumerate(added, model.get_vocab_size()))
    model.add_tokens([tokenizers.AddedToken(**token) for token in added])
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "mistral-7b-instruct-v0.2",
        "qwen2.5-7b-instruct",
        "qwen3-4b",
        "deepseek-r1-distill-qwen-1.5b",
    ],
)
def test_published_templates_give_transformers_ids(public_data, tmp_path, name):
    folder = public_data / "model_configs" / name
    if not (folder / "tokenizer.json").exists():
        folder = with_stand_in_vocabulary(folder, tmp_path / name)
    ours, theirs = load_tokenizer(folder), auto_tokenizer(folder)
    ours.save(tmp_path / "saved")
    saved = auto_tokenizer(tmp_path / "saved")
    for messages in conversations(system="mistral" not in name):
        assert ours.prompt(messages) == chat_ids(theirs, messages) == chat_ids(saved, messages)

    added = theirs.added_tokens_decoder
    spelled = "".join(token.content for token in added.values() if token.special)
    spelled += "".join(t.content for t in added.values() if t.content in theirs.chat_template)
    plain, hostile = ([i for i in ours.prompt(text) if i in added] for text in ("a", spelled))
    assert hostile == plain
    assert ours.response("a")[-1] == theirs.eos_token_id

    if "qwen3" not in name and "r1" not in name:  # those two rewrite a reply's thinking
        turn = [
            {"role": "user", "content": TEXTS[0]},
            {"role": "assistant", "content": "It is 42."},
        ]
        ids = ours.prompt(TEXTS[0]) + ours.response("It is 42.")
        assert ids == chat_ids(theirs, turn, open_reply=False)[: len(ids)]
        again = [*turn, {"role": "user", "content": TEXTS[2]}]
        assert ids + ours.follow_up(TEXTS[2]) == chat_ids(theirs, again)
    else:
        model, prompt = replace(tiny.model(), tokenizer=ours), ours.prompt("a")
        reply = scripted.play(reply_to(model, prompt, Sampling(9, think_budget=0)), ours, ["42$"])
        text = theirs.decode(prompt + reply.tokens.tolist()[:-1])
        assert text.endswith("<think>\n</think>\n\n42") and text.count("<think>") == 1
        assert theirs.convert_tokens_to_ids("</think>") in reply.tokens


def test_smollm_gives_transformers_ids_and_text():
    ours, theirs = locate(SMOL).tokenizer(), auto_tokenizer(SMOL)
    for messages in conversations(system=True):
        assert ours.prompt(messages) == chat_ids(theirs, messages)
    chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    assert ours.prompt("Hi") + ours.response("Hi") + ours.follow_up("Hi") == chat_ids(theirs, chat)
    for index in range(3, ours.words):
        assert ours.decode([index]) == theirs.decode([index])


def test_smollm_splits_numbers_as_its_file_says():
    """transformers 5 rebuilds this tokenizer without the file's rule that sets digits apart."""
    text = "Steps:\n\n1. Add  25"
    assert (
        locate(SMOL).tokenizer().encode(text)
        == tokenizers.Tokenizer.from_pretrained(SMOL).encode(text).ids
    )


def test_a_saved_tokenizer_gives_the_same_ids_on_real_problems(public_data, tmp_path):
    ours = locate(SMOL).tokenizer()
    ours.save(tmp_path)
    saved = auto_tokenizer(tmp_path)
    for line in (public_data / "gsm8k/test.jsonl").read_text().splitlines():
        messages = [{"role": "user", "content": "\n\n".join(json.loads(line).values())}]
        assert ours.prompt(messages) == chat_ids(saved, messages)


@pytest.mark.parametrize("words", [64, 512])
def test_transformers_reads_a_trained_tokenizer(tmp_path, words):
    texts = [*TEXTS, *(f"{a} + {a * 7}\n carry 1\n#### {a * 8}" for a in range(100))]
    ours = train_tokenizer(texts, words)
    ours.save(tmp_path)
    theirs = auto_tokenizer(tmp_path)
    for text in texts if words == 64 else [*texts, "Unseen: Ж"]:
        assert ours.prompt(text) == theirs(text + "\n")["input_ids"]
        assert theirs.decode(ours.encode(text)) == text
