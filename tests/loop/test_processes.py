"""Runs as real processes: several hosts, kills and a full disk."""

import signal

import pytest

from tests import tiny

pytestmark = pytest.mark.slow

# Dies as step 4's checkpoint is about to be committed: its files are written, under a draft name.
DIE_WHILE_SAVING = """
import os, sys
from reasonjax.cli import main

def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoints/4"):
        os.kill(os.getpid(), 9)

sys.addaudithook(watch)
main(sys.argv[1:])
"""

# From step 4's checkpoint on, the system refuses to let a file grow past 16 KiB.
RUN_OUT_OF_ROOM = """
import resource, sys
from reasonjax.checkpoint import Checkpoints
from reasonjax.cli import main

save = Checkpoints.save

def cramped(self, step, *arguments):
    if step == 4:
        self.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, 2**14))
    save(self, step, *arguments)

Checkpoints.save = cramped
main(sys.argv[1:])
"""


def finish(processes, *statuses):
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == list(statuses or [0] * len(outputs)), (
        outputs
    )
    return outputs


def saved_steps(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir() if path.is_dir())


@pytest.fixture(scope="module")
def straight(command, launch, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "straight"
    finish(launch(command(out)))
    return out


def test_a_run_killed_in_a_step_and_then_in_a_save_resumes_bit_for_bit(
    command, launch, straight, tmp_path
):
    run = tmp_path / "run"
    finish(launch(command(run), last_host={"FAULT": "9"}), -signal.SIGKILL)
    finish(launch(command(run), program=("-c", DIE_WHILE_SAVING)), -signal.SIGKILL)
    assert saved_steps(run) == ["2", "4.orbax-checkpoint-tmp"]
    [output] = finish(launch(command(run)))
    assert "after step 2" in output
    tiny.assert_same_run(run, straight)


def test_a_full_disk_leaves_the_last_checkpoint_whole(command, launch, straight, tmp_path):
    run = tmp_path / "run"
    [output] = finish(launch(command(run), program=("-c", RUN_OUT_OF_ROOM)), 2)
    assert "Cannot write" in output and "Traceback" not in output
    assert "2" in saved_steps(run)
    finish(launch(command(run)))
    tiny.assert_same_run(run, straight)


def test_two_hosts_give_the_one_host_result(command, launch, straight, tmp_path):
    layouts = "--layout", "fsdp=2,tensor=2", "--rollout-layout", "data=4"
    outputs = finish(launch(command(tmp_path / "run", *layouts), hosts=2, devices=2))
    assert ["Report:" in output for output in outputs] == [True, False]
    tiny.assert_same_run(tmp_path / "run", straight, tolerance=1e-4)


def test_two_hosts_stop_together_and_a_checkpoint_moves_between_host_counts(
    command, launch, straight, tmp_path
):
    run = tmp_path / "run"
    finish(launch(command(run, "--steps", 1)))
    finish(launch(command(run), hosts=2, last_host={"FAULT": str(int(signal.SIGTERM))}), 75, 75)
    assert saved_steps(run) == ["4"]
    finish(launch(command(run)))
    tiny.assert_same_run(run, straight, tolerance=1e-4)


def test_a_bad_reward_on_one_host_stops_both(command, launch, tmp_path):
    outputs = finish(launch(command(tmp_path / "run"), hosts=2, last_host={"FAULT": "nan"}), 2, 2)
    assert "Reward fragile gave nan" in outputs[0]
    assert saved_steps(tmp_path / "run") == ["2"]


def test_when_a_host_dies_in_a_save_the_other_fails_and_the_run_resumes(
    command, launch, straight, tmp_path
):
    run = tmp_path / "run"
    dying, survivor = launch(command(run), hosts=2, program=("-c", DIE_WHILE_SAVING))
    finish([dying], -signal.SIGKILL)
    survivor.communicate(timeout=150)
    assert survivor.returncode != 0
    assert "after step 2" in finish(launch(command(run)))[0]
    tiny.assert_same_run(run, straight, tolerance=1e-4)
