"""Recipes take steps on SmolLM2-135M with public data."""

import math
import shutil

import pytest

from tests import tiny
from tests.runs import train_apart

pytestmark = pytest.mark.slow

SAMPLED = "--problems 2 --samples 2 --max-tokens 32 --batch-size 1"


@pytest.mark.parametrize(
    ("file", "command"),
    [
        (
            "commonsenseqa/dev_rand_split.jsonl",
            "star --rounds 1 --round-steps 2 --problems-per-round 16 --max-tokens 32 "
            "--batch-size 1",
        ),
        ("gsm8k/test.jsonl", f"rft {SAMPLED}"),
        ("gsm8k/test.jsonl", f"step-dpo {SAMPLED} --rollouts 2"),
        ("gsm8k/example_model_solutions.jsonl", "dpo --batch-size 1"),
        ("math/math500_test.jsonl", "pretrain --batch-tokens 100 --passage-tokens 24"),
        ("gsm8k/test.jsonl", "quiet-star --batch-tokens 16 --passage-tokens 16 --thought-tokens 1"),
        ("prm800k/phase2_sample.jsonl", "prm --batch-size 1"),
    ],
    ids=lambda value: value.split()[0],
)
def test_two_steps(file, command, public_data, tmp_path):
    flags = ["--model", "smollm2-135m", "--data", public_data / file, "--steps", 2]
    train_apart([*command.split(), *flags, "--eval-size", 0], tmp_path / "run")
    lines = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    shutil.rmtree(tmp_path / "run")  # a checkpoint takes gigabytes
    assert len(lines) == 2
    assert all(math.isfinite(line["loss"]) and line["gradient_norm"] > 0 for line in lines)


def test_think_act(tmp_path):
    flags = "think-act --model smollm2-135m --data dialogues:size=20 --steps 2 --eval-size 0 "
    flags += "--rounds 1 --sft-steps 2 --sft-batch-size 1 --consistency-steps 1 --max-tokens 16 "
    flags += "--consistency-batch-size 2 --prompts-per-step 2 --group-size 2 --pair-dialogues 4"
    train_apart(flags.split(), tmp_path / "run")
    logs = {log.parent.name: tiny.read_lines(log) for log in tmp_path.rglob("metrics.jsonl")}
    shutil.rmtree(tmp_path / "run")
    assert {name: len(lines) for name, lines in logs.items()} == {
        "sft": 2,
        "consistency-1": 1,
        "run": 2,
    }
    assert all(math.isfinite(line["loss"]) for lines in logs.values() for line in lines)
    assert logs["sft"][0]["gradient_norm"] > 0 and logs["run"][0]["sampler_gap"] < 0.2
