"""Whole runs through the command line, in this process and on its eight devices."""

import json
import shutil
import signal
import tomllib

import jax
import pytest

from reasonjax.cli import main
from reasonjax.model import load_model
from reasonjax.run_folder.lock import lock
from tests import tiny


def fails(arguments, capsys, status=2):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == status
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def straight(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "straight"
    main(command(out))
    return out


def test_a_run_folder_holds_what_it_should(straight):
    config = tomllib.loads((straight / "config.toml").read_text())
    assert (config["format"], config["settings"]["kl"]) == (1, 0.04)
    assert config["versions"]["jax"] == jax.__version__
    metrics = tiny.read_lines(straight / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert {"loss", "step_seconds", "reward/fragile", "kl", "entropy", "length"} <= set(metrics[0])
    assert abs(metrics[0]["kl"]) < 1e-6 < metrics[-1]["kl"]
    samples = tiny.read_lines(straight / "samples.jsonl")
    assert [one["source"] for one in samples] == ["before"] * 5 + ["train"] * 72 + ["after"] * 5
    assert not {one["prompt"] for one in samples[:5]} & {one["prompt"] for one in samples[5:-5]}
    results = json.loads((straight / "summary.json").read_text())["results"]
    assert {"accuracy", "low", "high", "n", "tokens"} <= set(results["before"]) & set(
        results["after"]
    )
    assert (straight / "report.html").exists()


def test_a_run_folder_is_a_model(straight, capsys):
    sample = tiny.read_lines(straight / "samples.jsonl")[-1]
    main(["generate", "--model", str(straight), "--max-tokens", "8", "--json", sample["prompt"]])
    assert json.loads(capsys.readouterr().out)["text"] == sample["completion"]


@pytest.mark.parametrize("fault", ["nan", "inf", "raise"])
def test_a_bad_reward_stops_before_the_update_and_the_run_resumes(
    fault, command, straight, tmp_path, capsys, monkeypatch
):
    arguments = command(tmp_path / "run", "--checkpoint-every", 0)
    monkeypatch.setenv("FAULT", fault)
    message = fails(arguments, capsys)
    assert all(part in message for part in ("Reward fragile", "completion:", "Step 2 is saved"))
    monkeypatch.delenv("FAULT")
    main(arguments)
    tiny.assert_same_run(tmp_path / "run", straight)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(number, command, straight, tmp_path, capsys, monkeypatch, caplog):
    monkeypatch.setenv("FAULT", str(int(number)))
    assert "Stopped after step 3" in fails(command(tmp_path / "run"), capsys, status=75)
    monkeypatch.delenv("FAULT")
    with jax.log_compiles():
        main(command(tmp_path / "run"))
    assert not {"add_gradients", "apply", "decode"} & set(tiny.compilations(caplog.text))
    tiny.assert_same_run(tmp_path / "run", straight)


def test_more_steps_extend_a_finished_run_and_the_same_command_changes_nothing(
    command, straight, tmp_path
):
    main(command(tmp_path / "run", "--steps", 3))
    main(command(tmp_path / "run"))
    logs = (tmp_path / "run/metrics.jsonl").read_text()
    main(command(tmp_path / "run"))
    assert (tmp_path / "run/metrics.jsonl").read_text() == logs
    tiny.assert_same_run(tmp_path / "run", straight)


def test_the_default_folder_is_relative_and_found_again(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = command("")
    del arguments[arguments.index("--out") : arguments.index("--out") + 2]
    main(arguments)
    main(arguments)
    [run] = tmp_path.glob("runs/*")
    assert f"Resuming runs/{run.name} after step 6" in capsys.readouterr().err
    assert load_model(f"runs/{run.name}").params.spec.width == 32

    shutil.rmtree(run / "checkpoints")
    assert "finished run's logs" in fails(arguments, capsys)


def test_settings_may_change_after_a_failure_before_the_first_step(command, tmp_path, capsys):
    held_out = tmp_path / "long.jsonl"
    held_out.write_text(json.dumps({"question": "1" * 121, "answer": "1"}))
    assert "lower --max-tokens" in fails(command(tmp_path / "run", "--eval-data", held_out), capsys)
    main(command(tmp_path / "run"))
    assert len(tiny.read_lines(tmp_path / "run/metrics.jsonl")) == 6


def test_the_quickstart_ends_sft_early_and_refuses_a_trained_model(straight, tmp_path, capsys):
    small = "--data", "addition:digits=1", "--steps", "1", "--eval-size", "4", "--sft-accuracy", "0"
    main(["train", "--model", tiny.write_card(tmp_path), "--out", f"{tmp_path}/run/", *small])
    assert tiny.read_lines(tmp_path / "run/stages/sft/metrics.jsonl") == []
    assert len(tiny.read_lines(tmp_path / "run/metrics.jsonl")) == 1
    assert "would ruin" in fails(["train", "--model", str(straight)], capsys)


def test_a_run_is_not_evaluated_on_what_its_starting_model_trained_on(command, tmp_path, capsys):
    data = tmp_path / "sums.csv"
    data.write_text("question,answer\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(30)))
    main(command(tmp_path / "first", "--data", data, "--eval-size", 2, "--steps", 1))
    main(command(tmp_path / "next", "--data", data, "--model", tmp_path / "first", "--steps", 1))
    assert "Leaving out 3 of 5 problems" in capsys.readouterr().err
    assert json.loads((tmp_path / "next/summary.json").read_text())["results"]["after"]["n"] == 2


def test_another_seed_gives_other_samples(command, straight, tmp_path):
    main(command(tmp_path / "run", "--seed", 1))
    a, b = (tiny.read_lines(out / "samples.jsonl")[5] for out in (straight, tmp_path / "run"))
    assert a["prompt"] != b["prompt"] and a["completion"] != b["completion"]


def test_frozen_weights_give_new_samples_each_step_and_no_signal_is_reported(
    command, tmp_path, capsys
):
    data = tmp_path / "one.jsonl"
    data.write_text('{"question": "0123456789+", "answer": "1"}\n')
    frozen = "--data", data, "--learning-rate", 0, "--eval-size", 0, "--kl", 0
    main(command(tmp_path / "run", *frozen, reward="flat"))
    assert "teaches nothing" in capsys.readouterr().err
    samples = tiny.read_lines(tmp_path / "run/samples.jsonl")
    assert (
        len({tuple(one["completion"] for one in samples[at : at + 12]) for at in range(0, 72, 12)})
        == 6
    )


def test_a_conflicting_command_is_refused_and_changes_nothing(command, straight, capsys):
    before = {path: path.read_bytes() for path in straight.glob("*.*")}
    assert "kl was 0.04 and is now 0.1" in fails(command(straight, "--kl", 0.1), capsys)
    assert "steps was 6 and is now 4" in fails(command(straight, "--steps", 4), capsys)
    assert before == {path: path.read_bytes() for path in straight.glob("*.*")}


def test_a_folder_in_use_or_with_other_files_is_refused(command, tmp_path, capsys):
    with lock(tmp_path):
        assert "Another run is using" in fails(command(tmp_path), capsys)
    (tmp_path / "thesis.tex").write_text("precious")
    assert "holds other files" in fails(command(tmp_path), capsys)


def test_a_checkpoint_opens_on_another_mesh(straight):
    a, b = (
        load_model(str(straight), layout=one) for one in ("fsdp=8", "data=2,sequence=2,tensor=2")
    )
    assert a.params.output_matrix.sharding != b.params.output_matrix.sharding
    tiny.assert_trees_close(a.params.weights, b.params.weights, 0)


def test_lora_resumes_exactly_and_rl_from_it_starts_at_zero_kl(command, straight, tmp_path):
    adapted = "--lora-rank", 2, "--model", straight
    main(command(tmp_path / "whole", *adapted))
    main(command(tmp_path / "parts", *adapted, "--steps", 3))
    main(command(tmp_path / "parts", *adapted))
    tiny.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    main(command(tmp_path / "next", *adapted, "--model", tmp_path / "whole"))
    earlier, later = (
        tiny.read_lines(tmp_path / out / "metrics.jsonl") for out in ("whole", "next")
    )
    assert abs(later[0]["kl"]) < 1e-6 < earlier[-1]["kl"]
    after = tiny.read_lines(tmp_path / "whole/samples.jsonl")[-5:]
    before = tiny.read_lines(tmp_path / "next/samples.jsonl")[:5]
    assert [one["completion"] for one in before] == [one["completion"] for one in after]


@pytest.mark.slow
def test_whole_steps_through_the_pallas_kernels_give_the_xla_result(command, straight, tmp_path):
    main(command(tmp_path / "run", "--kernels", "pallas", "--layout", "fsdp=4,tensor=2"))
    tiny.assert_same_run(tmp_path / "run", straight, tolerance=1e-4)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (("--group-sise", 4), "--group-size"),
        (("--group-size", 1), "at least 2"),
        (("--kl-estimator", "k2"), "exact"),
        (("--top-p", 0.8), "--top-p"),
        (("--learning-rate", "nan"), "at least 0"),
        (("--layout", "tensor=8"), "These can: fsdp=8"),
        (("--layout", "fsdp=3"), "there are 8"),
        (("--layout", "fdsp=8"), "Did you mean 'fsdp'"),
        (("--max-tokens", 125), "context of 128"),
        (("--reward", "absent.py:f"), "no Python file absent.py"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_no_folder(extra, expected, command, tmp_path, capsys):
    assert expected in fails(command(tmp_path / "run", *extra), capsys)
    assert not (tmp_path / "run").exists()
