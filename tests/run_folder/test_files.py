import json

import pytest
from etils import epath

from reasonjax.errors import UserError
from reasonjax.run_folder import files, lock, manifest


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, monkeypatch):
    """A bucket is played by a local folder that is treated as remote."""
    for module in (files, lock):
        monkeypatch.setattr(module, "is_remote", lambda path: request.param == "bucket")
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    return epath.Path(tmp_path)


def test_a_log_is_cut_back_to_its_checkpoint_and_continued(folder):
    path = folder / "metrics.jsonl"
    path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"ste')
    with files.open_log(path, lambda record: record["step"] <= 2) as log:
        log.append([{"step": 3, "loss": float("nan")}])
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert lines == [{"step": 1}, {"step": 2}, {"step": 3, "loss": None}]


def test_a_folder_takes_one_run_at_a_time(folder):
    with lock.lock(folder), pytest.raises(UserError, match="Another run"), lock.lock(folder):
        pass
    (folder / lock.LOCK_FILE).write_text("left by a killed run")
    with lock.lock(folder):
        assert (folder / lock.LOCK_FILE).exists()


def test_changed_problems_and_later_formats_are_refused(tmp_path):
    folder, settings = epath.Path(tmp_path), {"data": "sums.csv", "steps": 2, "layout": "data"}
    manifest.write(folder, "sft", settings, "abc")
    manifest.check(folder, "sft", settings | {"layout": "fsdp"}, "abc")
    with pytest.raises(UserError, match=r"problems in sums\.csv have changed"):
        manifest.check(folder, "sft", settings, "abd")
    path = folder / manifest.FILE
    path.write_text(path.read_text().replace("format = 1", "format = 2"))
    with pytest.raises(UserError, match="Upgrade"):
        manifest.read(folder)
