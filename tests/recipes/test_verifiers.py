"""Labels from people, a PRM and a file, and verifiers as filters and rewards."""

import io

import pytest

from reasonjax.cli import main
from tests import tiny
from tests.runs import results

pytestmark = pytest.mark.slow

SAMPLED = "--problems 32 --samples 4 --best-of 4 --batch-size 8"


def test_people_label_a_prm_that_then_labels_filters_and_rewards(
    common, tmp_path, monkeypatch, capsys
):
    def train(command, name):
        main(["train", *command.split(), *common, "--out", str(tmp_path / name)])
        return tmp_path / name

    with pytest.raises(SystemExit):
        train(f"prm {SAMPLED} --labels people", "prm")
    request = next(line for line in capsys.readouterr().err.splitlines() if "x label" in line)
    monkeypatch.setattr("sys.stdin", io.StringIO("+\n-\n" * 500))
    main(request.split()[1:])
    prm = train(f"prm {SAMPLED} --labels people", "prm")
    assert {one["source"] for one in tiny.read_lines(prm / "data/solutions.jsonl")} == {"people"}

    orm = train(f"orm {SAMPLED} --labeller {prm} --outcome steps", "orm")
    assert {one["source"] for one in tiny.read_lines(orm / "data/solutions.jsonl")} == {
        f"prm {prm}"
    }
    assert "orm" in results(orm)

    with pytest.raises(SystemExit):
        train(f"prm {SAMPLED} --labeller {orm}", "refused")
    assert "must be a PRM" in capsys.readouterr().err

    rft = train(f"rft --problems 32 --samples 4 --reward {prm} --min-reward 1.1", "rft")
    assert tiny.read_lines(rft / "data/rationales.jsonl") == []

    rewards = f"--reward {prm} --reward {orm} --supervision process"
    grpo = train(f"grpo --prompts-per-step 32 --group-size 4 {rewards}", "grpo")
    line = tiny.read_lines(grpo / "metrics.jsonl")[0]
    assert {"accuracy", "reward/prm", "false_accepts/orm"} <= set(line) and line["gradient_norm"]


def test_a_file_without_labels_is_labelled_and_what_is_too_long_is_left_out(common, tmp_path):
    rows = [
        f"{a}+{b}+0,{a + b},{a}+{b}={a + b}\n#### {a + b + a % 2}"
        for a in range(9)
        for b in range(3)
    ]
    lines = ['{},{},"{}"'.format(*row.split(",")) for row in rows]
    lines += [line.replace('"', '"' + "1" * 200, 1) for line in lines]
    (tmp_path / "a.csv").write_text("\n".join(["question,answer,response", *lines]))
    flags = [
        "--data",
        str(tmp_path / "a.csv"),
        "--max-tokens",
        "16",
        "--out",
        str(tmp_path / "run"),
    ]
    main(["train", "prm", *common, "--rollouts", "4", "--batch-size", "8", *flags])
    labelled = tiny.read_lines(tmp_path / "run/data/solutions.jsonl")
    assert all(one["source"].startswith("hard rollouts") for one in labelled)
    assert {one["labels"][-1] for one in labelled} == {0, 1}
    assert "exceed the context" in (tmp_path / "run/report.html").read_text()
    assert "prm outcome AUC" in results(tmp_path / "run")
