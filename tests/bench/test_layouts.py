import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from reasonjax.bench import layouts
from reasonjax.bench.hardware import parse_pod
from reasonjax.bench.steps import Steps, Timing
from reasonjax.bench.workload import LayoutBench, Workload
from reasonjax.cli import main
from reasonjax.errors import UserError
from reasonjax.hub.cards import read_card
from reasonjax.sharding.layout import Layout

CARD = """[spec]
vocab_size = 32
width = 16
layers = 1
heads = 2
kv_heads = 2
head_dim = 8
mlp_width = 32
context = 128
"""
SMALL = ["--prompt-tokens", "8", "--max-tokens", "4", "--repeats", "1"]


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card.toml").write_text(CARD)
    return str(tmp_path / "card.toml")


class Scripted:
    """Steps with known times. A layout that splits heads runs out of memory."""

    def __init__(self, spec, work, layout, rollout):
        if layout.tensor > 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")
        self.timings = iter([(20, 10), (1, 3), (9, 2), (2, 1)])

    def step(self):
        return Timing(*next(self.timings), loss=0.0)

    def update_bytes(self):
        return 1000


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(layouts, "Steps", Scripted)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)


def test_a_real_step_is_timed_and_labelled(card, tmp_path, capsys):
    out = tmp_path / "out"
    chosen = ["--layout", "fsdp=4,tensor=2", "--rollout-layout", "data"]
    main(["bench", "layouts", "--model", card, *chosen, *SMALL, "--out", str(out), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((out / "layouts.json").read_text())
    assert report["measured_on"] == "8 simulated CPU devices"
    assert report["estimated_for"] == "8 x TPU v6e"
    (result,) = report["results"]
    assert (result["layout"], result["rollout_layout"]) == ("fsdp=4,tensor=2", "data=8")
    measured, planned = result["measured"], result["estimated"]["bytes_by_kind"]
    assert measured["tokens_per_second"] * measured["step_seconds"] == pytest.approx(8 * 4 * 4)
    assert measured["mfu"] is None
    assert measured["update_bytes_per_chip"] > planned["weights"] + planned["optimiser"]
    assert (out / "layouts.png").read_bytes().startswith(b"\x89PNG")


def test_figures_are_medians_and_mfu_uses_the_peak(scripted, monkeypatch, card, tmp_path):
    monkeypatch.setattr(layouts, "detect_pod", lambda: parse_pod("tpu7x-8"))
    report = layouts.bench_layouts(LayoutBench(model=card, layout=("fsdp",), out=f"{tmp_path}/out"))
    measured, estimated = (report["results"][0][name] for name in ("measured", "estimated"))
    seconds = [measured[f"{name}_seconds"] for name in ("rollout", "update", "step", "compile")]
    assert seconds == [2, 2, 4, 26]
    assert measured["mfu"] == pytest.approx(estimated["mfu"] * estimated["step_seconds"] / 4)
    assert measured["update_bytes_per_chip"] == 2000  # two devices to a chip


def test_running_out_of_memory_is_a_result(scripted, card, tmp_path, capsys):
    chosen = ["--layout", "data=4,tensor=2", "--layout", "data"]
    main(["bench", "layouts", "--model", card, *chosen, "--out", f"{tmp_path}/out"])
    table = capsys.readouterr().out
    assert "do not rank layouts for a TPU" in table
    assert table.index("data=8") < table.index("data=4,tensor=2") < table.index("out of memory")


def test_layouts_left_out_are_announced(scripted, card, tmp_path, capsys):
    report = layouts.bench_layouts(LayoutBench(model=card, most=1, out=f"{tmp_path}/out"))
    (result,) = report["results"]
    assert result["rollout_layout"] == result["layout"]
    assert "best 1 of 16 layouts" in capsys.readouterr().err


def test_mistakes_are_refused_before_anything_is_written(card, tmp_path):
    with pytest.raises(UserError, match="is not empty"):
        layouts.bench_layouts(LayoutBench(model=card, out=str(tmp_path)))
    with pytest.raises(UserError, match="cannot divide"):
        layouts.bench_layouts(LayoutBench(model=card, layout=("tensor",), out=f"{tmp_path}/out"))
    assert [file.name for file in tmp_path.iterdir()] == ["card.toml"]


@pytest.mark.slow
def test_plain_training_with_lora_runs_and_is_profiled(card, tmp_path):
    settings = LayoutBench(
        model=card,
        layout=("fsdp",),
        rollout=False,
        lora_rank=2,
        profile=True,
        out=f"{tmp_path}/out",
    )
    (result,) = layouts.bench_layouts(settings)["results"]
    assert (result["rollout_layout"], result["measured"]["rollout_seconds"]) == (None, 0)
    assert list(tmp_path.glob("out/profile/fsdp=8/**/*.xplane.pb"))


@pytest.mark.slow
def test_two_hosts_take_the_same_step_as_one_device(card, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "reasonjax", "bench", "layouts", "--model", card, *SMALL]
    command += ["--layout", "fsdp", "--rollout-layout", "data=2,tensor=2", "--json"]
    shared = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "REASONJAX_COORDINATOR": address,
        "REASONJAX_PROCESSES": "2",
    }
    processes = [
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=shared | {"REASONJAX_PROCESS_ID": host},
            stdout=subprocess.PIPE,
        )
        for host in "01"
    ]
    try:
        first, second = (process.communicate(timeout=600)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert b"{" not in second
    report = json.loads(first.splitlines()[-1])  # Gloo, which joins CPU hosts, prints lines too
    assert report["measured_on"] == "4 simulated CPU devices"
    assert (tmp_path / report["folder"] / "layouts.png").exists()
    alone = Steps(read_card(card).spec, Workload(**report["workload"]), Layout(), Layout()).step()
    assert report["results"][0]["measured"]["first_loss"] == pytest.approx(alone.loss, abs=1e-5)
