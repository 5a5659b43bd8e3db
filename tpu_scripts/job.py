"""What was asked for, and the record of it on the user's machine."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path


class Refused(Exception):
    """A mistake that the user can mend: exit status 2."""


class Failed(Exception):
    """The cloud or a host did not do what was asked: exit status 1."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@dataclasses.dataclass(frozen=True)
class Generation:
    cores_per_chip: int  # as the type's name counts them: v5p-16 has 8 chips, v6e-16 has 16
    single_hosts: tuple[int, ...]  # chips of the one-host slices; larger ones have 4 a host
    axes: int  # of the torus
    runtime: str | None = None  # for the Cloud TPU API
    machine: str | None = None  # for Compute Engine
    image: str = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"


GENERATIONS = {
    "v4": Generation(2, (4,), 3, "tpu-ubuntu2204-base"),
    "v5litepod": Generation(1, (1, 4, 8), 2, "v2-alpha-tpuv5-lite"),
    "v5p": Generation(2, (4,), 3, "v2-alpha-tpuv5", "ct5p-hightpu"),
    "v6e": Generation(1, (1, 4, 8), 2, "v2-alpha-tpuv6e", "ct6e-standard"),
    "tpu7x": Generation(2, (4,), 3, None, "tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x"),
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    tpu: str
    zone: str
    api: str
    slices: int
    spot: bool
    create_flags: list[str]

    @property
    def generation(self) -> Generation:
        return GENERATIONS[self.tpu.split("-")[0]]

    @property
    def chips(self) -> int:
        return int(self.tpu.split("-")[1]) // self.generation.cores_per_chip

    @property
    def hosts_per_slice(self) -> int:
        return 1 if self.chips in self.generation.single_hosts else self.chips // 4

    @property
    def topology(self) -> str:
        """The most even torus with sides that are powers of two: 32 chips are 4x8 or 2x4x4."""
        doublings, axes = self.chips.bit_length() - 1, self.generation.axes
        return "x".join(str(2 ** ((doublings + axis) // axes)) for axis in range(axes))

    def check(self) -> None:
        if not re.fullmatch(rf"({'|'.join(GENERATIONS)})-[1-9][0-9]{{0,4}}", self.tpu):
            types = ", ".join(f"{name}-N" for name in GENERATIONS)
            raise Refused(f"Unknown TPU type {self.tpu!r}. Choose from: {types}.")
        generation = self.generation
        sizes = [*generation.single_hosts, *(2**n for n in range(3, 4 * generation.axes + 1))]
        names = [f"{self.tpu.split('-')[0]}-{n * generation.cores_per_chip}" for n in sizes]
        if self.tpu not in names:
            choices = ", ".join(dict.fromkeys(names))
            raise Refused(f"{self.tpu} is not a supported size. Choose from: {choices}.")
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", self.zone):
            raise Refused(f"{self.zone!r} is not a zone. A zone looks like us-east5-b.")
        if self.api == "tpu" and generation.runtime is None:
            raise Refused(f"The Cloud TPU API does not offer {self.tpu}. Pass --api compute.")
        if self.api == "compute" and generation.machine is None:
            raise Refused(f"Compute Engine does not offer {self.tpu}. Pass --api tpu.")
        if self.api == "compute" and self.slices > 1:
            raise Refused("An instance group is one slice. For several, use --api tpu or GKE.")


@dataclasses.dataclass(frozen=True)
class Job:
    # The name of every cloud resource. Its random suffix means that it is nobody else's.
    resource: str
    project: str
    hardware: Hardware
    arguments: list[str]  # of `reasonjax`
    folder: str  # where they run, relative to the top of the working copy
    variables: list[str]  # names only: their values are never recorded
    packages: list[str]
    doctor: bool
    blocks: str | None  # REASONJAX_BLOCKS at launch, so that a restart uses the same

    @property
    def out(self) -> str | None:
        """The last --out among the arguments."""
        found = None
        for before, argument in zip(["", *self.arguments], self.arguments, strict=False):
            if before == "--out" or argument.startswith("--out="):
                found = argument.removeprefix("--out=")
        return found

    @property
    def in_bucket(self) -> bool:
        return re.match(r"gs://[^/]+/[^/]", self.out or "") is not None

    @property
    def on_host_disk(self) -> bool:
        """Whether the results would vanish with the slice."""
        return (self.arguments[0] == "train" or self.out is not None) and not self.in_bucket

    def check(self) -> None:
        hardware = self.hardware
        hardware.check()
        if not self.arguments:
            raise Refused("Say what to run after `--`, such as: -- train grpo --out gs://B/run")
        if self.arguments[0] == "reasonjax":
            raise Refused("Leave out `reasonjax`: the arguments after `--` are passed to it.")
        if self.on_host_disk and (hardware.spot or hardware.slices * hardware.hosts_per_slice > 1):
            raise Refused(
                "This job would lose its work: hosts share no disk, and a spot host's disk goes "
                "when it is preempted.\nAdd --out gs://BUCKET/FOLDER to the job's arguments."
            )
        self.environment()

    def environment(self) -> dict[str, str]:
        """The variables that the user forwards, with the values that they have now."""
        for name in self.variables:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                # Not repeated in the message, since it may hold a token.
                raise Refused("--env takes a variable's name alone. Export its value beforehand.")
            if name not in os.environ:
                raise Refused(f"The job needs the variable {name}. Export it and try again.")
        return {name: os.environ[name] for name in self.variables}


def records_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state) / "reasonjax/tpu"


class Record:
    """A job's folder on the user's machine. It is written before anything is created and
    removed after everything is deleted, so no resource is ever unaccounted for."""

    def __init__(self, parent: Path, name: str) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name):
            raise Refused(
                f"{name!r} cannot name a job. Use up to 40 lower-case letters, digits and "
                "hyphens, starting with a letter."
            )
        self.name = name
        self.folder = parent / name
        self.file = self.folder / "job.json"
        self.archive = self.folder / "code.tar.gz"
        self.results_on_host = self.folder / "results-on-host"  # exists if there may be any

    def load(self) -> Job:
        if not self.file.exists():
            raise Refused(f"No job named {self.name!r} was launched from here. `status` lists all.")
        fields = json.loads(self.file.read_text())
        return Job(**fields | {"hardware": Hardware(**fields["hardware"])})

    def save(self, job: Job) -> None:
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(job), indent=2))
        draft.replace(self.file)
        (self.folder / "outcome").unlink(missing_ok=True)

    def outcome(self) -> str | None:
        """How the job ended, or None while it is meant to be running."""
        file = self.folder / "outcome"
        return file.read_text() if file.exists() else None

    def end(self, outcome: str) -> None:
        if not self.outcome():
            (self.folder / "outcome").write_text(outcome)

    @contextlib.contextmanager
    def lock(self, wait: bool) -> Iterator[None]:
        """Held by whoever changes the slice, so that a watcher cannot undo a stop or a delete."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise Refused(f"{self.name} is being launched or watched already.") from None
                say(f"Waiting for the command that is launching or watching {self.name} to end.")
                fcntl.flock(file, fcntl.LOCK_EX)
            yield
