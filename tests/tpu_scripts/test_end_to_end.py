import json
import socket
import sys
from pathlib import Path

import pytest

STEPS = 30  # enough that the run is still going when it is preempted


def steps(run):
    file = run / "metrics.jsonl"
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line)["step"] for line in whole_lines]


@pytest.mark.slow
def test_a_real_run_on_two_hosts_survives_preemption(cloud):
    with socket.create_server(("127.0.0.1", 0)) as free:
        (cloud.folder / "port").write_text(str(free.getsockname()[1]))
    (cloud.folder / "python").write_text(sys.executable)
    cloud.install("real-job")
    cloud.script = Path(__file__).parents[2] / "tpu_scripts/tpu.py"  # uploads this checkout
    run = cloud.folder / "bucket/runs/sft"
    job = f"train sft --model tiny --data addition --steps {STEPS} --eval-size 0"
    job += " --checkpoint-every 2 --out gs://bucket/runs/sft"

    cloud.launch("--spot", "--poll=2", job=job.split())
    watch = cloud.spawn("watch", "demo", "--poll=2", "--restarts=1")
    cloud.until(lambda: len(steps(run)) >= 7 or watch.poll() is not None)
    cloud.preempt()
    assert not (run / "summary.json").exists()
    first_line = (run / "metrics.jsonl").read_text().split("\n")[0]

    output = cloud.result(watch)
    assert "preempted. Restart 1 of 1" in output and "demo: finished" in output
    assert steps(run) == list(range(1, STEPS + 1))
    # The line holds a timing, so a run that had started afresh would have changed it.
    assert (run / "metrics.jsonl").read_text().split("\n")[0] == first_line
    assert (run / "summary.json").exists()

    cloud.run("delete", "demo")
    assert cloud.resources() == cloud.homes() == []
