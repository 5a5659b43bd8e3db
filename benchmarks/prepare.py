"""Completes a job with its model folder and its tokens: `prepare.py JOB [GSM8K]`.

It runs in reasonjax's environment, outside the timings, so no trainer waits for a download.
"""

import json
import string
import sys
from pathlib import Path
from typing import Any

import jinja2.sandbox
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from workloads import RANDOM_QWEN, TINY, TINY_QWEN

PROBLEMS = 2000  # enough to find many of nearly the same length
QUESTION_TOKENS = 60  # about what a few-shot prompt must leave for its question
# Unused by the template, since a trainer that compares ids with the pad id would mask real tokens.
PAD = "<|endoftext|>"
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
TINY_LLAMA: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "rms_norm_eps": 1e-6}
QWEN_1_5B_DIMENSIONS = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000.0,
}
RANDOM_MODEL_CONFIGS = {
    TINY: TINY_LLAMA,
    TINY_QWEN: TINY_LLAMA | QWEN2,
    RANDOM_QWEN: TINY_LLAMA | QWEN2 | QWEN_1_5B_DIMENSIONS,
}

type Job = dict[str, Any]
type Problem = dict[str, str]


def generate_problems() -> list[Problem]:
    """Return problems of random words, for a workload that needs no data file."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list(string.ascii_lowercase), 4)) for _ in range(400)]

    def generate_text() -> str:
        return " ".join(random.choice(words, random.integers(40, 120)))

    return [{"question": generate_text(), "answer": generate_text()} for _ in range(PROBLEMS)]


def generate_weights(config: dict[str, Any]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    weights = {
        f"model.{name}.weight": (
            random.standard_normal(shape, np.float32) * shape[1] ** -0.5
            if len(shape) == 2
            else np.ones(shape, np.float32)
        )
        for name, shape in shapes.items()
    }
    if config["model_type"] == "qwen2":
        for name, shape in shapes.items():
            if name.endswith(("q_proj", "k_proj", "v_proj")):
                weights[f"model.{name}.bias"] = np.zeros(shape[0], np.float32)
    return weights


def save_random_model(directory: Path, config: dict[str, Any], problems: list[Problem]) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY_LLAMA["vocab_size"],
        special_tokens=[PAD, "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((one["question"] + one["answer"] for one in problems), trainer)
    # Extend the vocabulary to vocab_size, so that every sampled id decodes to distinct text.
    serialized = json.loads(tokenizer.to_str())
    unused_ids = range(tokenizer.get_vocab_size(), config["vocab_size"])
    serialized["model"]["vocab"] |= {f"[{token_id}]": token_id for token_id in unused_ids}
    (directory / "tokenizer.json").write_text(json.dumps(serialized))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (directory / "config.json").write_text(json.dumps(config))
    save_file(generate_weights(config), directory / "model.safetensors", metadata={"format": "pt"})


def link_model(folder: Path, name: str) -> None:
    """Link to the downloaded weights. The settings are copies, since `prepare` changes them."""
    settings = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    source = Path(snapshot_download(name, allow_patterns=[*settings, "model.safetensors"]))
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    for file in settings:
        (folder / file).write_bytes((source / file).read_bytes())


def choose_examples(
    job: Job, problems: list[Problem], tokenizer: Tokenizer, chat_template: str
) -> list[dict[str, Any]]:
    environment = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(chat_template)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    def example(question: str, answer: str) -> dict[str, Any]:
        messages = [{"role": "user", "content": question}]
        prompt = template.render(messages=messages, add_generation_prompt=True)
        made = {"question": question, "prompt": prompt, "prompt_ids": encode(prompt)}
        if job["method"] == "sft":
            made |= {"answer": answer, "answer_ids": encode(answer) + job["end_ids"][:1]}
        return made

    def length(one: dict[str, Any]) -> int:
        return len(one["prompt_ids"]) + len(one.get("answer_ids", []))

    shots, questions = "", []
    for problem in problems:
        longer = f"{shots}{problem['question']}\n{problem['answer']}\n\n"
        has_room = job["few_shot"] and len(questions) < 50  # then the shots are settled
        if has_room and length(example(longer, "")) + QUESTION_TOKENS <= job["example_tokens"]:
            shots = longer
        else:
            questions.append(problem)
    examples = [example(shots + one["question"], one["answer"]) for one in questions]
    wanted = job["steps"] * job["prompts_per_step"]
    if len(examples) < wanted:
        sys.exit(f"{job['steps']} steps need {wanted} problems, and there are {len(examples)}.")
    return sorted(examples, key=lambda one: abs(length(one) - job["example_tokens"]))[:wanted]


def prepare(job: Job, problems: list[Problem], folder: Path) -> Job:
    folder.mkdir()
    if job["model"] in RANDOM_MODEL_CONFIGS:
        save_random_model(folder, RANDOM_MODEL_CONFIGS[job["model"]], problems)
    else:
        link_model(folder, job["model"])
    config = json.loads((folder / "config.json").read_text())
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config | {"pad_token": PAD}))

    end_ids = [config["eos_token_id"]]
    if job["end_every"]:  # a BPE vocabulary starts with its commonest tokens
        end_ids += range(config["vocab_size"] // 32, config["vocab_size"], job["end_every"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))

    job = job | {"model": str(folder), "architecture": config, "end_ids": end_ids}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    examples = choose_examples(job, problems, tokenizer, tokenizer_config["chat_template"])
    return job | {"examples": examples}


def main(job_file: Path, gsm8k: Path | None = None) -> None:
    job = json.loads(job_file.read_text())
    if gsm8k is None:
        problems = generate_problems()
    else:
        with gsm8k.open(encoding="utf-8") as lines:
            problems = [json.loads(line) for line in lines if line.strip()][:PROBLEMS]
    job_file.write_text(json.dumps(prepare(job, problems, job_file.parent / "model")))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
