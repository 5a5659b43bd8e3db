import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COST = "costs money until you delete it"


def environment(home):
    return dict(item.split("=", 1) for item in (home / "environment").read_text().split("\0")[:-1])


def files(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_only_stand_ins_can_be_found(cloud):
    assert cloud.environment["PATH"] == str(cloud.bin)
    for tool in ("gcloud", "curl"):
        assert Path(shutil.which(tool, path=cloud.bin)).resolve().parent == cloud.bin.resolve()
    for tool in ("uv", "pip", "ssh", "scp", "python"):
        assert shutil.which(tool, path=cloud.bin) is None


def test_the_host_script_passes_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    done = subprocess.run([shellcheck, ROOT / "tpu_scripts/host.sh"], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_launch_status_logs_stop_and_delete(cloud, api):
    others = cloud.folder / "resources/instance-templates.demo"
    others.write_text("{}")
    cloud.new_slices_go("ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE")
    assert COST in cloud.launch(api)
    cloud.until_started(2)
    assert sorted(cloud.lines("doctored")) == sorted(cloud.lines("started")) == ["0", "1"]
    for home in cloud.homes():
        assert "--python 3.12" in (home / "uv-calls").read_text()
        assert "library jax[tpu]" in (home / "uv-calls").read_text()
        assert "\njax==" in (home / "uv-constraints").read_text()
        assert environment(home)["REASONJAX_COORDINATOR"] == "auto"
        assert environment(home)["JAX_COMPILATION_CACHE_DIR"] == "gs://bucket/runs/jax-cache"
    assert cloud.run("status").count("): running") == 2
    assert "loss 2.5" in cloud.run("logs", "demo")
    assert "still running" in cloud.launch(api, status=2)
    assert COST in cloud.run("stop", "demo")
    assert sorted(cloud.lines("saved")) == ["0", "1"]
    assert "job: stopped" in cloud.run("status", "demo")
    assert COST not in cloud.run("delete", "demo")
    assert cloud.resources() == [others]
    assert "No jobs" in cloud.run("status")


def test_arguments_and_tokens_reach_every_slice_intact_and_unseen(cloud):
    awkward = ["two words", "it's", '"quoted"', "$HOME", "$(pwd)", "`pwd`", "a\nb\n", "", "*"]
    awkward += ["back\\slash", "--", "a,b;c)", "é∑", "--tpu", "long" * 100]
    job = ["train", *awkward, "--out=gs://bucket/run"]
    token = cloud.environment["HF_TOKEN"] = "hf_made_up '$x"
    output = cloud.launch("--tpu=v6e-8", "--slices=2", "--env=HF_TOKEN", job=job)
    cloud.until_started(2)
    for home in cloud.homes():
        assert (home / "arguments").read_text().split("\0")[:-1] == job
        assert environment(home)["HF_TOKEN"] == token
        assert (home / "reasonjax-job/settings.sh").stat().st_mode & 0o077 == 0
    holders = {
        file.name
        for file in cloud.folder.parent.rglob("*")
        if file.is_file() and not file.is_symlink() and b"hf_made_up" in file.read_bytes()
    }
    assert holders == {"settings.sh", "environment"}  # not gcloud's calls, the record or a log
    assert "hf_made_up" not in output
    del cloud.environment["HF_TOKEN"]
    assert "needs the variable HF_TOKEN" in cloud.run("watch", "demo", status=2)


def test_tuned_block_sizes_reach_the_hosts(cloud):
    cloud.environment["REASONJAX_BLOCKS"] = "chunk=4096,tokens=1024"
    cloud.launch("--tpu=v6e-8", job=["bench", "layouts"])
    cloud.until_started(1)
    assert environment(cloud.homes()[0])["REASONJAX_BLOCKS"] == "chunk=4096,tokens=1024"
    # This job's results are in its log alone.
    assert "would lose the results" in cloud.run("watch", "demo", "--delete", status=2)


def test_the_working_copy_is_sent_as_it_stands_and_replaced_on_relaunch(cloud):
    texts = {".gitignore": "*.bin", "old.py": "", "gone.py": "", "sub/reward.py": "staged"}
    (cloud.work / "sub").mkdir()
    for name, text in texts.items():
        (cloud.work / name).write_text(text)
    cloud.git("add", ".")
    (cloud.work / "gone.py").unlink()
    texts = {"sub/reward.py": "edited", "new file.py": "", "weights.bin": "", ".env": "A=1"}
    for name, text in (texts | {"project-1a2b.json": '{"private_key": "none"}'}).items():
        (cloud.work / name).write_text(text)
    top, cloud.work = cloud.work, cloud.work / "sub"
    job = ["train", "--reward", "reward.py:score", "--out", "run"]
    assert ".env, which looks like a secret" in cloud.launch("--tpu=v6e-8", job=job)
    cloud.until_started(1)
    [home] = cloud.homes()
    work = home / "reasonjax-job/project"
    assert files(work) == {".gitignore", "old.py", "new file.py", "sub/reward.py"}
    assert (work / "sub/reward.py").read_text() == "edited"
    assert environment(home)["PWD"] == str(work / "sub")
    assert "tpu_scripts/tpu.py" in files(home / "reasonjax-job/library")

    cloud.run("stop", "demo")
    (work / "sub/checkpoint").touch()
    (top / "old.py").unlink()
    cloud.launch("--tpu=v6e-8", job=job)
    cloud.until_started(2)
    assert files(work) == {".gitignore", "new file.py", "sub/reward.py", "sub/checkpoint"}
    assert len(cloud.calls("create")) == 1

    assert "would lose the results" in cloud.run("delete", "demo", status=2)
    assert "would lose the results" in cloud.run("watch", "demo", "--delete", status=2)
    cloud.preempt()
    assert "would lose the results" in cloud.run("watch", "demo", status=2)
    assert (work / "sub/checkpoint").exists()
    cloud.run("delete", "demo", "--force")
    assert cloud.resources() == []


def test_an_installed_wheel_sends_itself(cloud, tmp_path):
    site = tmp_path / "site-packages"
    cloud.script = shutil.copytree(cloud.script.parent, site / "reasonjax/shipped/tpu_scripts")
    cloud.script /= "tpu.py"
    (site / "reasonjax/__init__.py").touch()
    (site / "reasonjax/shipped/constraints.txt").write_text("jax==1.2.3\n")
    (site / "reasonjax-0.1.0.dist-info").mkdir()
    (site / "reasonjax-0.1.0.dist-info/METADATA").write_text(
        "Name: reasonjax\nVersion: 0.1.0\nRequires-Dist: jax>=0.11.2\n"
        "Requires-Dist: wandb; extra == 'wandb'\n"
    )
    cloud.launch("--tpu=v6e-8")
    library = cloud.homes()[0] / "reasonjax-job/library"
    project = tomllib.loads((library / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == ["jax>=0.11.2"]
    assert {"reasonjax/__init__.py", "reasonjax/shipped/tpu_scripts/host.sh"} <= files(library)
    assert (cloud.homes()[0] / "uv-constraints").read_text() == "jax==1.2.3\n"


@pytest.mark.parametrize(("package", "constrained"), [("wandb", True), ("jax==0.11.2", False)])
def test_a_package_is_constrained_unless_its_pin_conflicts(cloud, package, constrained):
    cloud.launch("--tpu=v6e-8", f"--install={package}")
    last_call = (cloud.homes()[0] / "uv-calls").read_text().splitlines()[-1]
    assert last_call.endswith(package)
    assert ("--constraint=" in last_call) == constrained


@pytest.mark.parametrize(
    ("api", "fault", "left"),
    [
        ("--api=tpu", "queued-resources create", 0),
        ("--api=tpu", "host.sh setup", 1),
        ("--api=compute", "create workload-policy", 1),
        ("--api=compute", "managed create", 2),
        ("--api=compute", " ssh ", 3),
    ],
)
def test_a_launch_that_fails_half_way_warns_and_can_be_deleted(cloud, api, fault, left):
    cloud.fail(fault)
    output = cloud.launch(api, status=1)
    assert "Quota exceeded" in output and COST in output
    assert len(cloud.resources()) == left
    cloud.run("delete", "demo")
    assert cloud.resources() == []


def test_a_request_that_the_cloud_fails_is_explained_and_can_be_repeated(cloud):
    cloud.new_slices_go("ACCEPTED", "PROVISIONING", "FAILED")
    assert "no more capacity" in cloud.launch("--tpu=v6e-8", status=1)
    assert "another slice" in cloud.launch("--tpu=v5p-16", status=2)
    cloud.new_slices_go("ACTIVE")
    cloud.launch("--tpu=v6e-8")
    cloud.until_started(1)
    assert len(cloud.resources()) == 1


def test_a_launch_interrupted_in_the_queue_is_deleted_once_the_cloud_allows(cloud):
    cloud.new_slices_go("WAITING_FOR_RESOURCES")
    launch = cloud.spawn("launch", "demo", "--tpu=v6e-8", "--zone=us-east5-a", "--", "doctor")
    cloud.until(cloud.resources)
    launch.send_signal(signal.SIGINT)
    assert COST in cloud.result(launch, status=130)
    cloud.fail("describe")  # an error is not taken to mean that the slice is gone
    assert COST in cloud.run("delete", "demo", status=1)
    cloud.fail()
    cloud.set_states(*["PROVISIONING"] * 5, "ACTIVE")
    cloud.run("delete", "demo")
    assert cloud.resources() == []


def test_the_job_does_not_start_if_the_doctor_fails_on_one_host(cloud):
    (cloud.folder / "sick1").touch()
    assert "host 1:\nthe kernel disagrees" in cloud.launch(status=1)
    assert cloud.lines("started") == []
    cloud.launch("--no-doctor")
    cloud.until_started(2)


@pytest.mark.parametrize(
    ("flags", "job", "message"),
    [
        ("", "train --out runs/a", "would lose its work"),
        ("", "train --out gs://bucket/a --out=local", "would lose its work"),
        ("--tpu=v6e-8 --spot", "train", "would lose its work"),
        ("--tpu=v6e-8 --slices=2", "train", "would lose its work"),
        ("--tpu=v9-8", "doctor", "Unknown TPU type"),
        ("--tpu=v6e-12", "doctor", "v6e-8, v6e-16"),
        ("--tpu=tpu7x-16 --api=tpu", "doctor", "--api compute"),
        ("--api=compute --slices=2", "doctor", "one slice"),
        ("--zone=us-east5", "doctor", "not a zone"),
        ("--env=HF_TOKEN=hf_made_up", "doctor", "name alone"),
        ("", "eval --data=ignored.jsonl", "would not find ignored.jsonl"),
        ("", "", "Say what to run"),
    ],
)
def test_mistakes_are_refused_before_anything_is_created(cloud, flags, job, message):
    (cloud.work / ".gitignore").write_text("ignored.jsonl")
    (cloud.work / "ignored.jsonl").touch()
    output = cloud.launch(*flags.split(), job=job.split(), status=2)
    assert message in output
    assert COST not in output and "hf_made_up" not in output
    assert cloud.calls("create") == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tpu=v5litepod-16 --spot", "--runtime-version=v2-alpha-tpuv5-lite --spot --worker=3"),
        ("--tpu=v4-32 --slices=3 --create-flag=--reserved", "--node-count=3 --reserved"),
        ("--tpu=v6e-8 --api=compute", "--machine-type=ct6e-standard-8t --size=1"),
        ("--tpu=v6e-32 --api=compute", "--accelerator-topology=4x8 --size=8"),
        ("--tpu=v5p-64 --api=compute", "--accelerator-topology=2x4x4 --size=8"),
        (
            "--tpu=tpu7x-256 --spot",
            "--machine-type=tpu7x-standard-4t --accelerator-topology=4x4x8 --size=32 "
            "--provisioning-model=SPOT --region=us-east5",
        ),
    ],
)
def test_a_dry_run_prints_the_commands_and_runs_none(cloud, flags, expected):
    output = cloud.launch("--dry-run", *flags.split())
    commands = [shlex.split(line) for line in output.splitlines() if line.startswith("gcloud ")]
    assert set(expected.split()) <= {word for command in commands for word in command}
    assert "--command=bash reasonjax-job/host.sh start job" in commands[-1]
    assert cloud.lines("calls") == []
    assert not list(Path(cloud.environment["HOME"]).rglob("job.json"))


def test_a_dry_run_of_delete_leaves_the_job_alone(cloud):
    cloud.launch("--tpu=v6e-8")
    calls = cloud.lines("calls")
    assert "queued-resources delete demo-" in cloud.run("delete", "demo", "--dry-run")
    assert cloud.lines("calls") == calls
    assert "job: running" in cloud.run("status", "demo")
