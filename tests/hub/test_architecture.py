import json
from dataclasses import replace

import pytest

from reasonjax.errors import UserError
from reasonjax.hub.architecture import config_from_spec, differences, spec_from_config
from reasonjax.hub.cards import card_names, read_card
from reasonjax.nn.params import count, declare
from reasonjax.nn.spec import ModelSpec, Rope

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
LLAMA = SIZES | {"model_type": "llama"}

# Parameters in each publisher's safetensors files.
PUBLISHED = {
    "smollm2-135m": 134_515_008,
    "smollm2-360m": 361_821_120,
    "llama2-7b": 6_738_415_616,
    "llama2-70b": 68_976_648_192,
    "llama3.2-1b": 1_235_814_400,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "mistral-7b": 7_241_732_096,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-32b": 32_763_876_352,
    "r1-distill-qwen-1.5b": 1_777_088_000,
    "qwen3-0.6b": 596_049_920,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-32b": 32_762_123_264,
    "gemma2-2b": 2_614_341_888,
    "gemma2-9b": 9_241_705_984,
    "gemma3-1b": 999_885_952,
}


def test_cards_have_the_published_parameter_counts():
    cards = {name: read_card(name) for name in card_names()}
    assert {name: count(declare(c.spec)) for name, c in cards.items() if c.source} == PUBLISHED


@pytest.mark.parametrize("name", card_names())
def test_every_card_survives_a_config_file(name):
    spec = read_card(name).spec
    assert differences(spec, spec_from_config(json.loads(json.dumps(config_from_spec(spec))))) == []


@pytest.mark.parametrize(
    ("card", "folder"),
    [
        ("mistral-7b", "mistral-7b-instruct-v0.2"),
        ("qwen2.5-7b", "qwen2.5-7b-instruct"),
        ("qwen3-4b", "qwen3-4b"),
        ("r1-distill-qwen-1.5b", "deepseek-r1-distill-qwen-1.5b"),
    ],
)
def test_cards_match_published_configs(public_data, card, folder):
    config = json.loads((public_data / "model_configs" / folder / "config.json").read_text())
    spec = spec_from_config(config)
    assert replace(read_card(card).spec, context=spec.context) == spec


def test_a_bare_config_takes_transformers_defaults():
    expected = ModelSpec(64, 32, 4, 4, 4, 8, 48, context=2048, tied=False, norm_epsilon=1e-6)
    assert spec_from_config(LLAMA) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    ],
)
def test_both_spellings_of_rotary_settings_are_read(settings):
    assert spec_from_config(LLAMA | settings).rope == Rope(500.0, "linear", 4.0)


def test_the_text_model_of_a_multimodal_gemma_is_read():
    text = SIZES | {"sliding_window": 9, "sliding_window_pattern": 3}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    spec = spec_from_config(
        outer | {"text_config": text, "vision_config": {}, "boi_token_index": 5}
    )
    assert (spec.family, spec.window, spec.windowed_layers) == ("gemma3_text", 9, (0, 1, 3))
    assert (spec.rope, spec.window_rope) == (Rope(1e6, "linear", 8.0), Rope(1e4))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4.0}}, "low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "relu"}, "relu"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"a_new_idea": 0}, "a_new_idea"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "multiple of kv_heads"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 4}, "layer_types"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(settings, named):
    with pytest.raises(UserError, match=named):
        spec_from_config(LLAMA | settings)


def test_a_model_that_its_family_cannot_express_is_not_described():
    with pytest.raises(UserError, match="llama cannot express this model's qk_norm"):
        config_from_spec(replace(spec_from_config(LLAMA), qk_norm=True))
