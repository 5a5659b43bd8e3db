import json

import numpy as np
import pytest

from tests import tiny
from tests.loop.conftest import REWARDS
from tests.runs import train_apart

CARD = """[spec]
vocab_size = 64
width = 32
layers = 1
heads = 2
kv_heads = 1
head_dim = 16
mlp_width = 64
context = 2048
"""


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [["grpo", "--group-size", 6], ["ppo"]], ids=lambda one: one[0])
def test_nothing_compiles_after_step_2_with_uneven_prompts_and_responses(recipe, tmp_path):
    random = np.random.default_rng(0)
    lengths = np.minimum(random.geometric(1 / 40, 100), 200)
    questions = ("".join(random.choice(list("0123456789+-abc"), length)) for length in lengths)
    records = (json.dumps({"question": question, "answer": "1"}) for question in questions)
    (tmp_path / "problems.jsonl").write_text("\n".join(records))
    (tmp_path / "card.toml").write_text(CARD)
    (tmp_path / "rewards.py").write_text(REWARDS)
    arguments = [*recipe, "--model", tmp_path / "card.toml", "--data", tmp_path / "problems.jsonl"]
    arguments += ["--steps", 20, "--prompts-per-step", 4, "--max-tokens", 700, "--eval-size", 0]
    train_apart([*arguments, "--reward", f"{tmp_path / 'rewards.py'}:varied"], tmp_path / "run")
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert len({line["length_max"] for line in metrics}) > 10
    assert metrics[0]["compile_count"] > 0
    assert [line["compile_count"] for line in metrics[2:]] == [0] * 18
    assert all(0 < line["slot_utilization"] <= 1 for line in metrics)
