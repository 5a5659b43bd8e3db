"""Each source reads a local stand-in, in a process of its own that may not use the network."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

LOAD = """
import json, socket, sys
def refuse(*arguments): raise SystemExit("tried the network")
socket.socket.connect = socket.getaddrinfo = refuse
from reasonjax.errors import UserError
from reasonjax.tasks.load import load_task
from reasonjax.tasks.settings import DataSettings
{prepare}
task = load_task(DataSettings(data=sys.argv[1]))
try:
    load_task(DataSettings(data=sys.argv[1] + "_absent"))
except UserError as error:
    message = str(error)
sides = [sorted([p.prompt, p.answer] for p in side) for side in (task.train, task.held_out)]
print(json.dumps([*sides, task.notes, message, "tensorflow" in sys.modules]))
"""
# The real gsm8k builder, with its downloads replaced by the stand-in files.
LOCAL_GSM8K = """
import tensorflow_datasets as tfds
tfds.download.DownloadManager.download_and_extract = lambda self, urls: {
    split: f"files/{split.split('_')[0]}.jsonl" for split in urls
}
"""


@pytest.mark.parametrize(("data", "prepare"), [("tfds:gsm8k", LOCAL_GSM8K), ("hf:files", "")])
def test_a_source_holds_out_its_test_split(tmp_path, data, prepare):
    (tmp_path / "files").mkdir()
    for split, numbers in {"train": (1, 2, 3), "test": (3, 4)}.items():
        rows = [{"question": f"Café {n}+{n}?", "answer": f"Add.\n#### {2 * n}"} for n in numbers]
        (tmp_path / f"files/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    local = {
        "TFDS_DATA_DIR": f"{tmp_path}/tfds",
        "HF_HOME": f"{tmp_path}/hf",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-c", LOAD.format(prepare=prepare), data]
    run = subprocess.run(
        command, cwd=tmp_path, env=os.environ | local, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    train, held_out, notes, message, tensorflow = json.loads(run.stdout.splitlines()[-1])
    assert train == [["Café 1+1?", "2"], ["Café 2+2?", "4"]]
    assert held_out == [["Café 3+3?", "6"], ["Café 4+4?", "8"]]
    assert notes[0].startswith("Removed 1 of 3")
    assert f"load {data}_absent: " in message and message.count("\n") < 4
    assert not tensorflow


OFFLINE = """
import socket, sys, time
def refuse(*arguments, **options): raise socket.gaierror(-3, "no network")
socket.socket.connect = socket.getaddrinfo = refuse
waits = []
time.sleep = waits.append
from reasonjax.errors import UserError
from reasonjax.tasks.load import load_task
from reasonjax.tasks.settings import DataSettings
try:
    load_task(DataSettings(data=sys.argv[1]))
except UserError as error:
    print(sum(waits), error)
"""


@pytest.mark.parametrize("data", ["tfds:gsm8k", "hf:openai/gsm8k:main"])
def test_a_missing_network_is_named_without_a_long_wait(tmp_path, data):
    local = {"TFDS_DATA_DIR": f"{tmp_path}/tfds", "HF_HOME": f"{tmp_path}/hf"}
    command = [sys.executable, "-c", OFFLINE, data]
    run = subprocess.run(command, env=os.environ | local, capture_output=True, text=True)
    assert f"Cannot download {data}: its server is out of reach" in run.stdout, run.stderr
    assert float(run.stdout.partition(" Cannot")[0].split()[-1]) < 60  # seconds it would sleep
