"""Logits, tensors and greedy text against transformers'."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from reasonjax.hub import export as exporting
from reasonjax.hub import locate
from reasonjax.hub.export import export
from reasonjax.model import Model
from reasonjax.nn.params import Params, declare, declare_lora, initialise
from reasonjax.nn.transformer import logits
from reasonjax.sampler import Sampling, generate
from reasonjax.sharding.layout import Layout
from reasonjax.text.tokenizer import train_tokenizer

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 4096,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 50}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA | {"rope_scaling": LINEAR, "rope_local_base_freq": 500, "sliding_window_pattern": 3}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_scaling": LINEAR}),
    "llama3": ("llama", {"rope_theta": 5e4, "rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 50, "head_dim": 16}),
    "qwen2": ("qwen2", WINDOWS | {"rope_theta": 1e6}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", GEMMA | CAPS),
    "gemma3": ("gemma3_text", GEMMA3),
}
TOKENS = np.random.default_rng(0).integers(0, 64, (1, 2048))


def randomised(model):
    """Every weight matters, including the norms and biases that start as constants."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.15 * torch.randn_like(weight))
    return model.eval()


def load_in_transformers(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_same_logits(params, model, tokens, tolerance):
    import torch

    with torch.no_grad():
        theirs = model(torch.tensor(tokens)).logits.numpy()
    gap = np.abs(np.asarray(logits(params, tokens)) - theirs).max()
    print(f"largest difference {gap:.1e}")
    assert gap < tolerance and theirs.std() > 0.3


def load_params(folder):
    source = locate(folder)
    return Params(source.spec, source.spec.vocab_size, source.weights(Layout().mesh()))


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers_in_and_out(name, tmp_path, monkeypatch):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    family, settings = FAMILIES[name]
    old_spelling = json.dumps(SIZES | settings | {"model_type": family})
    config = AutoConfig.for_model(**json.loads(old_spelling))
    torch.manual_seed(0)
    theirs = randomised(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    theirs.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    params = load_params(tmp_path / "in")
    assert_same_logits(params, theirs, TOKENS, 1e-4)
    (tmp_path / "in/config.json").write_text(old_spelling)
    assert locate(tmp_path / "in").spec == params.spec

    monkeypatch.setattr(exporting, "SHARD_BYTES", 30_000)
    export(params, train_tokenizer(["1 + 2"], 64), tmp_path / "out")
    jax.tree.map(np.testing.assert_array_equal, tensors(tmp_path / "in"), tensors(tmp_path / "out"))
    assert_same_logits(params, load_in_transformers(tmp_path / "out"), TOKENS, 1e-4)


def test_a_multimodal_gemma_gives_its_text_logits(tmp_path):
    import torch
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 1}
    config = Gemma3Config(text_config=SIZES | GEMMA3, vision_config=vision)
    torch.manual_seed(0)
    theirs = randomised(Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    assert_same_logits(load_params(tmp_path), theirs, TOKENS[:, :128], 1e-4)


def test_an_export_is_the_adapted_model_with_its_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    spec, random = locate("tiny").spec, np.random.default_rng(0)
    weights = initialise(declare(spec), jax.random.key(0), Layout().mesh())
    lora = jax.tree.map(lambda w: random.normal(0, 0.1, w.shape), declare_lora(spec, 2))
    params = Params(spec, spec.vocab_size, weights, jax.device_put(lora), lora_scale=2.0)
    tokenizer = train_tokenizer(["12 + 30 = 42"], spec.vocab_size)
    export(params, tokenizer, tmp_path)
    assert_same_logits(params, load_in_transformers(tmp_path), TOKENS[:, :64], 1e-4)
    ids = AutoTokenizer.from_pretrained(tmp_path)("12 + 30\n")["input_ids"]
    assert ids == tokenizer.prompt("12 + 30")


@pytest.mark.parametrize("card", ["smollm2-135m", "smollm2-360m"])
def test_smollm_gives_transformers_logits_and_greedy_text(card):
    import torch
    from transformers import AutoTokenizer

    source, mesh = locate(card), Layout().mesh()
    name = source.origin
    questions = ["What is 17 + 25?", "Name three planets, and say which of them is the largest."]
    model = Model(card, load_params(card), source.tokenizer(), mesh, mesh)
    prompts = [model.tokenizer.prompt(question) for question in questions]
    greedy = Sampling(max_tokens=24, temperature=0.0)
    completions = generate(model, prompts, greedy, key=jax.random.key(0))
    tokens = np.array([[*prompts[1], *completions[1][0].tokens]])
    ours = np.asarray(logits(model.params, tokens))
    del model  # both copies at once would double the memory

    theirs, tokenizer = load_in_transformers(name), AutoTokenizer.from_pretrained(name)
    for prompt, (completion,) in zip(prompts, completions, strict=True):
        ids = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0]
        assert completion.tokens.tolist() == ids[len(prompt) :].tolist()
        assert completion.text == tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
    with torch.no_grad():
        gap = np.abs(ours - theirs(torch.tensor(tokens)).logits.numpy()).max()
    print(f"largest difference {gap:.1e}")
    assert gap < 1e-3
