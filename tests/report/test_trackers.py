import struct
import sys

import pytest

from reasonjax.errors import UserError
from reasonjax.report.trackers import open_trackers


@pytest.fixture
def no_extras(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for module in ("tensorboardX", "wandb"):
        monkeypatch.setitem(sys.modules, module, None)  # importing it now fails


def test_with_no_names_nothing_is_imported_or_written(no_extras, tmp_path):
    with open_trackers([], tmp_path, {}) as log:
        log(1, {"loss": 1.0})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("tensorboard", r"reasonjax\[tensorboard\]"),
        ("wandb", r"reasonjax\[wandb\]"),
        ("wanb", "'wandb'"),
    ],
)
def test_a_missing_or_mistyped_tracker_is_refused_at_once(no_extras, tmp_path, name, remedy):
    with pytest.raises(UserError, match=remedy), open_trackers([name], tmp_path, {}):
        pass
    assert not list(tmp_path.iterdir())


def train_and_resume(name, folder):
    """Three steps, and then a second attempt from a checkpoint after the first."""
    for losses in ({1: 3.0, 2: 2.0, 3: float("nan")}, {2: 1.5, 3: 1.0}):
        with open_trackers([name], folder, {"seed": 7}) as log:
            for step, loss in losses.items():
                log(step, {"loss": loss, "kl": None})


def records(data, header, length_at, trailer):
    """The payloads of a file of length-prefixed records."""
    while data:
        (length,) = struct.unpack_from("<H", data, length_at)
        yield data[header : header + length]
        data = data[header + length + trailer :]


@pytest.mark.slow
def test_tensorboard_continues_a_resumed_run_and_hides_the_lost_steps(tmp_path):
    event = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    train_and_resume("tensorboard", tmp_path)
    events = [
        event.FromString(record)
        for file in sorted((tmp_path / "tensorboard").iterdir())
        for record in records(file.read_bytes(), header=12, length_at=0, trailer=4)
    ]
    values = [(one.step, value) for one in events for value in one.summary.value]
    losses = [(step, value.simple_value) for step, value in values if value.tag == "loss"]
    assert losses == [(1, 3.0), (2, 2.0), (2, 1.5), (3, 1.0)]
    assert {value.tag for _, value in values} == {"loss", "settings/text_summary"}
    assert [one.step for one in events if one.HasField("session_log")] == [1, 2]


@pytest.mark.slow
def test_wandb_continues_a_resumed_run_and_keeps_repeated_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    record = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record
    try:
        train_and_resume("wandb", tmp_path)
    finally:
        wandb.teardown()
    logged = [
        record.FromString(payload)
        for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
        for payload in records(file.read_bytes()[7:], header=7, length_at=4, trailer=0)
    ]
    runs = [one.run for one in logged if one.HasField("run")]
    assert {run.run_id for run in runs} == {(tmp_path / "wandb-id.txt").read_text()}
    assert ("seed", "7") in [(item.key, item.value_json) for item in runs[0].config.update]
    rows = [
        {item.key or item.nested_key[0]: item.value_json for item in one.history.item}
        for one in logged
        if one.HasField("history")
    ]
    losses = [(int(row["step"]), float(row["loss"])) for row in rows if "loss" in row]
    assert losses == [(1, 3.0), (2, 2.0), (2, 1.5), (3, 1.0)]
