"""Variants of the self-taught recipes give the same run whether or not they crash."""

import json

import pytest

from reasonjax.tasks.load import load_task
from reasonjax.tasks.settings import DataSettings
from tests import tiny
from tests.runs import check_recipe

pytestmark = pytest.mark.slow


def test_star(common, tmp_path, monkeypatch):
    flags = f"--model {tiny.write_card(tmp_path)} --sft-steps 80 --sft-learning-rate 1e-2 "
    flags += "--steps 4 --rounds 2 --round-steps 2 --problems-per-round 32 --hint ={{answer}}"
    results = check_recipe(["star", *common, *flags.split()], tmp_path, monkeypatch, die_after=93)
    assert set(results) == {"before", "after", "answer only", "examples only", "no rationalisation"}
    kept = load_task(DataSettings(data=str(tmp_path / "resumed/data/round-2.jsonl")), hold_out=0)
    assert all("=" not in problem.question and problem.solution for problem in kept.train)
    curve = json.loads((tmp_path / "resumed/curves/rounds.json").read_text())
    assert [point["x"] for point in curve["lines"]["2 terms"]] == [0, 1, 2]


def test_online_rft(common, tmp_path, monkeypatch):
    command = "rft --online --prompts-per-step 32 --samples 4"
    assert {"before", "after"} <= set(
        check_recipe([*command.split(), *common], tmp_path, monkeypatch)
    )
    assert all(
        line["gradient_norm"] for line in tiny.read_lines(tmp_path / "resumed/metrics.jsonl")
    )


def test_a_file_of_preferences(common, tmp_path, monkeypatch):
    rows = [f"{a}+{b}+0,#### {a + b},#### {a + b + 1}" for a in range(5) for b in range(4)]
    (tmp_path / "pairs.csv").write_text("\n".join(["prompt,chosen,rejected", *rows]))
    command = ["dpo", *common, "--data", tmp_path / "pairs.csv", "--batch-size", 4]
    assert set(check_recipe(command, tmp_path, monkeypatch)) == {"pair accuracy"}
    first = tiny.read_lines(tmp_path / "resumed/metrics.jsonl")[0]
    assert first["loss"] == pytest.approx(0.6931, abs=1e-4)
