import json
import subprocess
import sys
import tomllib

import pytest
from etils import epath

from reasonjax.cli import main
from reasonjax.evaluation.seen import record_seen
from reasonjax.measure import policy
from reasonjax.model import load_model
from reasonjax.run_folder import manifest
from reasonjax.tasks.load import load_task
from reasonjax.tasks.settings import DataSettings

EVAL = ["eval", "--model", "tiny", "--max-tokens", "4"]


@pytest.fixture(scope="module")
def untrained():
    return load_model("tiny", corpus=["Question: Answer: 0123456789+=#\n"])


@pytest.fixture
def problems(tmp_path, untrained, monkeypatch):
    monkeypatch.setattr(policy, "load_policy", lambda name, layout: untrained)
    path = tmp_path / "problems.jsonl"
    rows = ({"question": f"{n}+1", "answer": f"{n}+1={n + 1}\n#### {n + 1}"} for n in range(9))
    path.write_text("\n".join(map(json.dumps, rows)))
    return ["--data", str(path)]


def test_a_few_shot_vote_keeps_its_samples_and_settings(problems, tmp_path, capsys):
    out = tmp_path / "kept"
    flags = ["--search", "majority", "--prompting", "few-shot", "--shots", "2", "--eval-size", "7"]
    main([*EVAL, *problems, *flags, "--json", "--out", str(out)])
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((out / "summary.json").read_text())

    result = printed["results"]["vote of 8"]
    samples = [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]
    assert (result["n"], len(samples)) == (7, 56)
    assert result["tokens"] == sum(sample["tokens"] for sample in samples)
    assert len({sample["completion"] for sample in samples[:8]}) > 1
    # Two examples and seven problems use each of the nine questions once.
    questions = [part.split("\n")[0] for s in samples for part in s["prompt"].split("Question: ")]
    assert sorted(map(questions.count, set(questions) - {""})) == [8] * 7 + [56] * 2
    settings = tomllib.loads((out / "config.toml").read_text())["settings"]
    assert (settings["temperature"], settings["samples"], settings["seed"]) == (0.7, 8, 0)


@pytest.mark.slow
def test_one_model_on_both_sides_of_the_comparison_scores_the_same(problems, capsys):
    main([*EVAL, *problems, "--base", "tiny", "--samples", "2", "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert results["base once"] == results["trained once"]
    assert results["base vote of 2"] == results["trained vote of 2"]
    assert results["base vote of 2"]["tokens"] > results["base once"]["tokens"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--samples", "4", "--temperature", "0"], "copies of one answer"),
        (["--samples", "0"], "--samples is 0"),
        (["--samples", "100000"], "the limit is"),
        (["--base", "tiny", "--samples", "1"], "at least 2"),
        (["--shots", "2"], "--prompting few-shot"),
        (["--prompting", "few-shot"], "--eval-data"),
        (["--out", "."], "is not empty"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(problems, monkeypatch, capsys, flags, message):
    monkeypatch.delattr(policy, "load_policy")
    with pytest.raises(SystemExit, match="2"):
        main([*EVAL, *problems, *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "count"), [([], 1), (["--seen", "keep"], 9)])
def test_a_runs_training_problems_are_left_out(
    problems, tmp_path, capsys, monkeypatch, flags, count
):
    recorded = {"data": problems[1], "model": "tiny", "eval_size": 1}
    task = load_task(DataSettings(data=problems[1]), hold_out=1)
    manifest.write(epath.Path(tmp_path), "sft", recorded, task.digest())
    record_seen(epath.Path(tmp_path), task.train)
    # It has no checkpoint.
    monkeypatch.setattr("reasonjax.measure.problems.require_policy", lambda name: None)
    main([*EVAL, *problems, "--model", str(tmp_path), "--json", *flags])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["results"]["greedy"]["n"] == count
    assert ("Leaving out 8 of 9" in printed.err) == (not flags)


def test_the_commands_import_without_jax():
    code = "import sys, reasonjax.cli.eval, reasonjax.cli.grade; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
