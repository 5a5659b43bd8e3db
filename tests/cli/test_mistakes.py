"""Ordinary mistakes and damaged files get a short message with a remedy, and lose nothing."""

import shutil

import pytest

from reasonjax.cli import main
from reasonjax.text.tokenizer import train_tokenizer
from tests import tiny
from tests.runs import train_apart

DATA = "--data chain:terms=2,size=50"
READERS = [
    "generate --model {run} --max-tokens 4 1+2",
    f"eval --model {{run}} {DATA}",
    "export {run} {new}",
    f"train grpo --model {{run}} {DATA} --out {{new}}",
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = f"sft --model {tiny.write_card(folder)} {DATA} --steps 1 --eval-size 0"
    train_apart(flags.split(), folder / "run")
    return folder / "run", f"train {flags} --out {{run}}"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def contents(folder):
    return {file: file.read_bytes() for file in folder.glob("checkpoints/**/*") if file.is_file()}


def refused(command, capsys, **fields):
    with pytest.raises(SystemExit, match="2"):
        main(command.format(**fields).split())
    message = capsys.readouterr().err.rpartition("error: ")[2]
    assert len(message.splitlines()) <= 8 and len(message) < 700
    return " ".join(message.split())


@pytest.mark.parametrize("command", [*READERS, "resume"])
def test_a_cut_off_checkpoint(command, trained, run, tmp_path, capsys):
    for file, data in contents(run).items():
        file.write_bytes(data[: len(data) // 2] if len(data) > 4000 else data)
    command, before = trained[1] if command == "resume" else command, contents(run)
    assert "damaged or incomplete" in refused(command, capsys, run=run, new=tmp_path / "new")
    assert contents(run) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize("words", [20, 600])
def test_another_models_tokenizer(command, words, run, tmp_path, capsys):
    train_tokenizer(["0123456789+-=# is another text"], max(words, 30)).save(run / "model")
    assert "tokenizer" in refused(command, capsys, run=run, new=tmp_path / "new")


@pytest.mark.parametrize(
    "name", ["model/model.toml", "config.toml", "summary.json", "metrics.jsonl"]
)
def test_a_damaged_file_of_a_run(name, trained, run, capsys):
    (run / name).write_text('{"cut\n')
    command = READERS[0] if name.endswith(".toml") else trained[1]
    assert name in refused(command, capsys, run=run)


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"train {name} --data {{file}}"
            for name in ("sft", "pretrain", "prm", "reasoner", "safety")
        ),
        "eval --model tiny --data {file}",
        "scale budget --model tiny --data {file}",
        "score --model tiny {file}",
        "grade {file}",
        "label {file}",
    ],
)
def test_an_empty_data_set(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").write_text("\n")
    assert "empty.jsonl" in refused(command, capsys, file="empty.jsonl")
    assert [file.name for file in tmp_path.iterdir()] == ["empty.jsonl"]


def test_a_batch_too_large_for_memory(run, tmp_path, monkeypatch, capsys):
    command = f"train sft --model {run} {DATA} --eval-size 0 --out {tmp_path / 'new'}"
    assert "the limit is" in refused(f"{command} --batch-size 100000000", capsys)
    monkeypatch.setattr("reasonjax.memory.physical_bytes", lambda: 2**22)
    assert "Lower --rows-per-device" in refused(f"{command} --rows-per-device 64", capsys)
    monkeypatch.setattr("reasonjax.memory.physical_bytes", lambda: 2**12)
    assert "Use a smaller model" in refused(READERS[0], capsys, run=run)
