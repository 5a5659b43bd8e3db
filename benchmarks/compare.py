"""Times reasonjax, TRL and Tunix in turn on the same work, on this machine's CPU or GPU.

Run it with a Python that has reasonjax installed. Each peer is installed with uv into its own
directory under benchmarks/.environments. The table goes to standard output.
"""

import argparse
import dataclasses
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import figures
from workloads import DEFAULT, RANDOM_QWEN, TINY, TINY_QWEN, WORKLOADS

HERE = Path(__file__).resolve().parent
PEER_REQUIREMENTS = {
    "trl": [
        *("trl==1.21.0", "torch==2.16.0", "transformers==5.27.1"),
        *("accelerate==1.16.0", "datasets==5.2.0", "peft==0.22.0"),
    ],
    "tunix": [
        *("google-tunix==0.1.8", "jax==0.11.0", "flax==0.12.8"),
        *("optax==0.2.9", "qwix==0.1.10", "transformers==5.12.1"),
    ],
}
# Each peer's library and rollout mode. Which mode is faster depends on the device and workload.
PEERS = {
    "trl": ("trl", "static"),
    "trl-continuous": ("trl", "continuous"),
    "tunix": ("tunix", "static"),
    "tunix-grouped": ("tunix", "grouped"),
}
VARIABLES = os.environ | {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or start-up would time the compiling of PyTorch's source
}
DEVICE_VARIABLES = {
    "cpu": {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
    "gpu": {
        "JAX_PLATFORMS": "cuda,cpu",
        "CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    },
}
DEFAULT_MEMORY_GIB = {"cpu": 16.0, "gpu": 96.0}
OVERRIDABLE_FIELDS = ("prompts_per_step", "max_tokens", "micro_batch_size")
GPU_MEMORY_ERRORS = ("CUDA out of memory", "RESOURCE_EXHAUSTED")
# What the `reasonjax` command asks of glibc. It speeds the peers up too, so every trainer gets it.
ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
type Table = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Trainer:
    library: str
    python: Path
    runner_directory: Path
    environment: dict[str, str]
    rollout: str = "static"


class RunFailed(Exception):
    pass


class OverMemory(RunFailed):
    pass


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def call(*command: str | Path, environment: dict[str, str], cwd: str | Path = HERE) -> str:
    """Run an untimed command, and give its standard output."""
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return done.stdout


def install_peer(library: str, device: str) -> Path:
    """Install the pinned requirements of `library`, and return its interpreter."""
    directory = HERE / ".environments" / library
    python = directory / "bin" / "python"
    requirements = PEER_REQUIREMENTS[library]
    if library == "tunix" and device == "gpu":
        requirements = [*requirements, "jax[cuda13]"]
    # Inside the checkout, uv would apply reasonjax's constraints to the peer.
    uv = ["uv", "--quiet", "--directory", tempfile.gettempdir()]
    if not python.exists():
        call(*uv, "venv", "--no-project", "--python", "3.12", directory, environment=VARIABLES)
    call(*uv, "pip", "install", "--python", python, *requirements, environment=VARIABLES)
    return python


def get_baseline_checkout(baseline: str, temporary_directory: Path) -> Path:
    """Return `baseline` if it is a directory. Otherwise extract that git revision."""
    if Path(baseline).is_dir():
        checkout = Path(baseline).resolve()
    else:
        checkout, archive = temporary_directory / "baseline", temporary_directory / "baseline.tar"
        call("git", "archive", "-o", archive, baseline, environment=VARIABLES, cwd=HERE.parent)
        shutil.unpack_archive(archive, checkout, filter="data")
    for required in ("benchmarks/run_reasonjax.py", "reasonjax/__init__.py"):
        if not (checkout / required).is_file():
            sys.exit(f"--baseline {baseline} has no {required}.")
    return checkout


def set_up_trainers(flags: argparse.Namespace, temporary_directory: Path) -> dict[str, Trainer]:
    """Return the trainers by name, with their packages installed and their bytecode compiled."""
    environment, python = VARIABLES | DEVICE_VARIABLES[flags.device], Path(sys.executable)
    checkouts = {"reasonjax": HERE.parent}
    if flags.baseline:
        name = f"reasonjax@{flags.baseline}"
        checkouts[name] = get_baseline_checkout(flags.baseline, temporary_directory)
    trainers = {}
    for name, checkout in checkouts.items():
        # PYTHONPATH takes precedence over the installed reasonjax.
        search_path = os.pathsep.join(filter(None, [str(checkout), os.getenv("PYTHONPATH")]))
        trainers[name] = Trainer(
            "reasonjax", python, checkout / "benchmarks", environment | {"PYTHONPATH": search_path}
        )
    for name in flags.peers:
        library, rollout = PEERS[name]
        peer_python = python if flags.current_python else install_peer(library, flags.device)
        trainers[name] = Trainer(library, peer_python, HERE, environment, rollout)
    for name, trainer in trainers.items():
        note(f"Setting up {name}")
        command = trainer.python, "-c", f"import run_{trainer.library}"
        call(*command, environment=trainer.environment, cwd=trainer.runner_directory)
    return trainers


def is_applicable(trainer: Trainer, job: Table) -> bool:
    """Return False if the trainer's rollout mode cannot be faster than "static" on `job`."""
    if trainer.rollout == "grouped":
        return job["prompts_per_step"] > 1 and job["end_every"] > 0
    return trainer.rollout == "static" or job["method"] == "grpo"


def wait_within(process: subprocess.Popen[bytes], memory_gib: float) -> float:
    """Wait for the process and give its peak resident GiB. It is stopped past `memory_gib`."""
    status_file = Path(f"/proc/{process.pid}/statm")
    while True:
        finished, status, usage = os.wait4(process.pid, os.WNOHANG)
        if finished:
            process.returncode = os.waitstatus_to_exitcode(status)
            return usage.ru_maxrss / 2**20
        resident = int(status_file.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        if resident > memory_gib * 2**30:
            process.kill()
            raise OverMemory(f"needs over {memory_gib:g} GiB")
        time.sleep(0.2)


def run(trainer: Trainer, job: Table, cache: Path, memory_gib: float) -> Table:
    """The result of one runner's process, with its start time and peak memory."""
    folder = Path(tempfile.mkdtemp(dir=cache.parent))
    job_file, result_file, log_file = folder / "job.json", folder / "result.json", folder / "log"
    (folder / "scratch").mkdir()
    job_file.write_text(
        json.dumps(job | {"scratch": str(folder / "scratch"), "rollout": trainer.rollout})
    )
    variables = (
        trainer.environment
        | ALLOCATOR
        | {
            "HF_HUB_OFFLINE": "1",
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
    )
    runner = trainer.runner_directory / f"run_{trainer.library}.py"
    command = [trainer.python, runner, job_file, result_file]
    start = time.time()
    with (
        log_file.open("w") as log,
        subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process,
    ):
        peak = wait_within(process, memory_gib)
    if process.returncode == -signal.SIGKILL:
        raise OverMemory("killed, probably for lack of memory")
    if process.returncode:
        output = log_file.read_text(errors="replace")
        note(output[-3000:])
        if any(error in output for error in GPU_MEMORY_ERRORS):
            raise OverMemory("out of device memory")
        raise RunFailed(f"exit status {process.returncode}")
    result = json.loads(result_file.read_text())
    if len(result["steps"]) != job["steps"]:
        raise RunFailed(f"ran {len(result['steps'])} of {job['steps']} steps")
    return result | {"start": start, "peak_gib": peak}


def measure(trainer: Trainer, job: Table, rate: float, flags: argparse.Namespace) -> Table:
    """A trainer's figures at its fastest setting that fits in memory, from a cold cache."""
    cache = Path(tempfile.mkdtemp(dir=Path(job["model"]).parent))
    try:
        result = run(trainer, job, cache, flags.memory_gib)
        measured = figures.summarise(job, result, rate) | {
            "peak_gib": result["peak_gib"],
            "versions": result["versions"],
            "setting": result["setting"] + (", checkpointing" if job["checkpointing"] else ""),
        }
        if flags.warm_start:
            again = run(trainer, job | {"steps": 1}, cache, flags.memory_gib)
            measured["warm_first_step_seconds"] = again["steps"][0]["end"] - again["start"]
        return measured
    except RunFailed as failure:
        if isinstance(failure, OverMemory) and not job["checkpointing"]:
            note(f"{trainer.library}: {failure}. Trying again with activation checkpointing.")
            return measure(trainer, job | {"checkpointing": True}, rate, flags)
        return {"error": str(failure)}


def get_workload(name: str, flags: argparse.Namespace) -> Table:
    """Return the named workload's settings, with the overrides in `flags`."""
    workload = dataclasses.asdict(WORKLOADS[name])
    if flags.tiny_model:
        workload["model"] = TINY_QWEN if workload["model"] == RANDOM_QWEN else TINY
    for field in OVERRIDABLE_FIELDS:
        if getattr(flags, field) is not None:
            workload[field] = getattr(flags, field)
    return workload


def make_job(workload: Table, directory: Path, autocast: bool, flags: argparse.Namespace) -> Table:
    job = workload | {"steps": flags.steps + 1, "device": flags.device, "autocast": autocast}
    file = directory / "job.json"
    file.write_text(json.dumps(job | {"checkpointing": False}))
    data_files = [] if workload["synthetic_problems"] else [flags.gsm8k.resolve()]
    call(sys.executable, "prepare.py", file, *data_files, environment=VARIABLES)
    return json.loads(file.read_text())


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gsm8k", type=Path, help="GSM8K's train.jsonl")
    add("--device", choices=DEVICE_VARIABLES, default="cpu")
    add("--baseline", help="also time this git revision or checkout directory of reasonjax")
    add("--current-python", action="store_true", help="run the peers with this interpreter")
    add("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT)
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--steps", type=int, default=3, help="timed steps, after the first")
    add("--warm-start", action="store_true", help="also time a start with a warm compilation cache")
    add("--tiny-model", action="store_true", help="use the tiny model throughout, as a quick check")
    add("--memory-gib", type=float, help="a trainer's host memory limit: 16, or 96 with a GPU")
    for field in OVERRIDABLE_FIELDS:
        add(f"--{field.replace('_', '-')}", type=int, help="overrides the workload's value")
    add("--out", type=Path, default=Path(time.strftime("runs/compare-%Y%m%d-%H%M%S.json")))
    flags = parser.parse_args()
    if sys.platform != "linux":
        parser.error("memory is measured through /proc, so this needs Linux")
    if flags.gsm8k and not flags.gsm8k.is_file():
        parser.error(f"--gsm8k {flags.gsm8k} is not a file")
    for field in ("steps", *OVERRIDABLE_FIELDS):
        if (value := getattr(flags, field)) is not None and value < 1:
            parser.error(f"--{field.replace('_', '-')} must be at least 1, got {value}")
    for name in flags.workloads:
        workload = get_workload(name, flags)
        if not workload["synthetic_problems"] and not flags.gsm8k:
            parser.error(f"workload {name} requires --gsm8k")
        sequence_count = workload["prompts_per_step"] * workload["group_size"]
        if (size := workload["micro_batch_size"]) and sequence_count % size:
            parser.error(f"--micro-batch-size {size} must divide {name}'s {sequence_count} samples")
    if flags.out.exists():
        parser.error(f"{flags.out} exists: choose another --out")
    if flags.peers and not flags.current_python and not shutil.which("uv"):
        parser.error("the peers are installed with uv: pip install uv")
    flags.memory_gib = flags.memory_gib or DEFAULT_MEMORY_GIB[flags.device]
    return flags


def measure_matmul_rates(trainer: Trainer, framework: str, device: str) -> dict[str, float]:
    command = trainer.python, "probe.py", framework, device
    return json.loads(call(*command, environment=trainer.environment))


def describe_machine(device: str) -> str:
    description = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    if device == "gpu":
        code = "import jax; print(jax.devices()[0].device_kind)"
        gpu_name = call(sys.executable, "-c", code, environment=VARIABLES | DEVICE_VARIABLES["gpu"])
        description = f"{gpu_name.strip()} and {description}"
    return description


def compare_trainers(trainers: dict[str, Trainer], flags: argparse.Namespace) -> None:
    rates = {"jax": measure_matmul_rates(trainers["reasonjax"], "jax", flags.device)}
    if trl := next((one for one in trainers.values() if one.library == "trl"), None):
        rates["torch"] = measure_matmul_rates(trl, "torch", flags.device)
    autocast = "torch" in rates and rates["torch"]["bfloat16"] > rates["torch"]["float32"]
    rate = max(rates["jax"].values())
    machine = describe_machine(flags.device)
    workloads = {name: get_workload(name, flags) for name in flags.workloads}
    results: dict[str, dict[str, Table]] = {name: {} for name in workloads}
    report = {
        "command": sys.argv,
        "machine": machine,
        "operations_per_second": rates,
        "workloads": workloads,
        "results": results,
    }
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    for workload_name, rows in results.items():
        with tempfile.TemporaryDirectory(prefix="reasonjax-compare-") as directory:
            job = make_job(workloads[workload_name], Path(directory), autocast, flags)
            for name, trainer in trainers.items():
                if not is_applicable(trainer, job):
                    continue
                note(f"Running {workload_name} with {name}")
                rows[name] = measure(trainer, job, rate, flags)
                flags.out.write_text(json.dumps(report, indent=1))  # an interruption loses little
    print(figures.markdown(results))
    print(
        f"\n{machine}; means of {flags.steps} steps after the first"
        f"{', all on the tiny model' if flags.tiny_model else ''}. Ratios are to reasonjax. "
        f"The floor is at {rate / 1e9:.0f} GFLOP/s, JAX's best matrix product here."
    )
    note(f"Wrote {flags.out}")
    if any("error" in one for rows in results.values() for one in rows.values()):
        sys.exit(1)


def main() -> None:
    flags = parse_flags()
    with tempfile.TemporaryDirectory(prefix="reasonjax-baseline-") as directory:
        compare_trainers(set_up_trainers(flags, Path(directory)), flags)


if __name__ == "__main__":
    main()
