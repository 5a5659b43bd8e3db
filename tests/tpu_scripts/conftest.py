"""A cloud made of folders and local processes, and a user who runs the scripts against it."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "tpu_scripts"
CONSTRAINTS_PATH = SCRIPTS.parent / "constraints.txt"
STAND_INS = Path(__file__).parent / "stand_ins"
# PATH is one folder with these and the stand-ins, so no real gcloud, curl, uv or pip is on it.
TOOLS = "bash cat cp dirname env flock git grep gzip mkdir rm sed setsid sh sleep tail tar true"
TOOLS += " wc xargs"


class Cloud:
    def __init__(self, root):
        self.folder, self.work, self.bin = root / "cloud", root / "my work", root / "bin"
        for folder in (self.folder / "resources", self.folder / "hosts", self.work, self.bin):
            folder.mkdir(parents=True)
        for tool in TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool) or pytest.skip(f"needs {tool}"))
        for name in ("curl", "power-off"):
            shutil.copy(STAND_INS / name, self.bin)
        command = shlex.join([sys.executable, "-IS", str(STAND_INS / "gcloud.py")])
        (self.bin / "gcloud").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.bin / "gcloud").chmod(0o755)
        shutil.copy(STAND_INS / "uv", self.folder)
        self.install("quick-job")
        self.new_slices_go("ACTIVE")
        self.fail()
        # A checkout that holds only the scripts, to keep the upload small.
        self.script = shutil.copytree(SCRIPTS, root / "checkout/tpu_scripts") / "tpu.py"
        self.environment = {"PATH": str(self.bin), "HOME": str(root), "CLOUD": str(self.folder)}
        shutil.copy(CONSTRAINTS_PATH, root / "checkout")
        (root / "checkout/.gitignore").write_text("__pycache__/\n")
        for repository in (self.work, root / "checkout"):
            self.git("init", str(repository))
        self.processes = []

    def git(self, *arguments):
        options = {"cwd": self.work, "env": self.environment, "capture_output": True}
        subprocess.run(["git", *arguments], check=True, **options)

    def spawn(self, command, *arguments):
        python = ["env", "--default-signal=INT", sys.executable, "-S"]  # as in a terminal
        process = subprocess.Popen(
            [*python, self.script, command, "--poll=0.05", *arguments],
            cwd=self.work,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.append(process)
        return process

    def result(self, process, status=0):
        output, _ = process.communicate(timeout=900)
        assert process.returncode == status, output
        assert "Traceback" not in output
        return output

    def run(self, *arguments, status=0):
        return self.result(self.spawn(*arguments), status)

    def launch(self, *flags, job=("train", "grpo", "--out", "gs://bucket/runs/a"), status=0):
        """Two hosts, unless `flags` say otherwise."""
        hardware = ["--tpu=v5p-16", "--zone=us-east5-a"]
        return self.run("launch", "demo", *hardware, *flags, "--", *job, status=status)

    def until(self, condition):
        deadline = time.monotonic() + 900
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def until_started(self, count):
        self.until(lambda: len(self.lines("started")) >= count)

    def lines(self, name):
        file = self.folder / name
        return file.read_text().splitlines() if file.exists() else []

    def calls(self, word):
        return [call for call in map(json.loads, self.lines("calls")) if word in call]

    def resources(self):
        return sorted((self.folder / "resources").iterdir())

    def homes(self):
        return sorted((self.folder / "hosts").iterdir())

    def install(self, stand_in):
        shutil.copy(STAND_INS / stand_in, self.folder / "reasonjax")

    def replace(self, file, value):
        (self.folder / "draft").write_text(json.dumps(value))
        (self.folder / "draft").replace(file)

    def new_slices_go(self, *states):
        self.replace(self.folder / "states", states)

    def fail(self, *patterns):
        self.replace(self.folder / "faults", patterns)

    def set_states(self, *states):
        for file in self.resources():
            self.replace(file, json.loads(file.read_text()) | {"states": states})

    def end_job(self, *statuses):
        for host, status in enumerate(statuses):
            self.replace(self.folder / f"exit{host}", status)

    def power_off(self, *homes):
        for home in homes:
            subprocess.run(["power-off", home], env=self.environment, check=True)

    def preempt(self):
        """The hosts vanish first, and the cloud reports it afterwards."""
        for home in self.homes():
            (home / ".place").unlink()
        self.power_off(*self.homes())
        self.set_states("SUSPENDED")


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    for process in cloud.processes:
        if process.poll() is None:
            process.kill()
            process.communicate()
    cloud.power_off(*cloud.homes())


@pytest.fixture(params=["--api=tpu", "--api=compute"])
def api(request):
    return request.param
