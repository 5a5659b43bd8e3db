"""The package as users install it, run from outside the checkout."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
CONSTRAINTS_PATH = ROOT / "constraints.txt"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def run(*command, cwd):
    """As on a fresh machine: outside this environment, and with nothing compiled yet."""
    variables = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    variables["JAX_COMPILATION_CACHE_DIR"] = str(cwd / ".jax_cache")
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(requirement, folder):
    run("uv", "venv", "--no-project", "--python", sys.executable, "env", cwd=folder)
    run("uv", "pip", "install", "--python", "env", "-c", CONSTRAINTS_PATH, requirement, cwd=folder)
    return folder / "env/bin/reasonjax"


def results(folder):
    [summary] = folder.glob("runs/*/summary.json")
    return json.loads(summary.read_text())["results"]


def read_constraints():
    return [line for line in CONSTRAINTS_PATH.read_text().splitlines() if not line.startswith("#")]


def test_pyproject_has_the_same_constraints_as_constraints_txt():
    assert PYPROJECT["tool"]["uv"]["constraint-dependencies"] == read_constraints()


def test_every_declared_dependency_has_a_tested_version_in_its_range():
    versions = dict(line.split("==") for line in read_constraints())
    project = PYPROJECT["project"]
    optional = [
        *project["optional-dependencies"].values(),
        *PYPROJECT["dependency-groups"].values(),
    ]
    for group in [project["dependencies"], *optional]:
        for requirement in map(Requirement, group):
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.slow
def test_from_a_wheel_the_quickstart_learns_addition(tmp_path):
    run("uv", "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    shipped = {name.removeprefix("reasonjax/shipped/") for name in names if "/shipped/" in name}
    tracked = run("git", "ls-files", "configs", "models", "train", "tpu_scripts", cwd=ROOT)
    assert shipped == {*tracked.split(), "constraints.txt"}

    output = run(install(wheel, tmp_path), "train", cwd=tmp_path)
    before, after = (results(tmp_path)[name] for name in ("before", "after"))
    assert before["accuracy"] < 0.5 and after["accuracy"] >= 0.9 and after["n"] >= 500
    assert "reasonjax generate --model runs/" in output


@pytest.mark.slow
def test_from_a_git_url_training_runs(tmp_path):
    command = install(f"git+{ROOT.as_uri()}", tmp_path)
    run(command, "train", "--sft-steps", "2", "--steps", "2", cwd=tmp_path)
    assert results(tmp_path)["after"]["n"] == 500
