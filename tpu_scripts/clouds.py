"""Two ways to get a slice from Google Cloud. Each says which resources make one and what
state it is in; the rest of the program does not know which is in use."""

import dataclasses
import json
import shlex
import subprocess
import sys
from typing import Any, Literal

from job import Failed, Job, Refused


def gcloud(command: list[str], stream: bool = False) -> str:
    """Run gcloud and return what it printed, or with `stream` let it print."""
    try:
        done = subprocess.run(
            ["gcloud", *command],
            stdin=subprocess.DEVNULL,
            capture_output=not stream,
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise Refused("Install the Google Cloud CLI (gcloud), then run `gcloud init`.") from None
    if done.returncode:
        reason = (done.stderr or "").strip()[-3000:]
        raise Failed(f"`gcloud {shlex.join(command)}` failed:\n{reason}")
    return done.stdout or ""


@dataclasses.dataclass(frozen=True)
class Resource:
    kind: str  # gcloud's command group
    place: list[str]
    create_flags: list[str]
    delete_flags: list[str] = dataclasses.field(default_factory=list)
    create_verb: str = "create"


@dataclasses.dataclass(frozen=True)
class Host:
    kind: str  # the command group that has its ssh and scp
    name: str
    flags: list[str]


@dataclasses.dataclass(frozen=True)
class Slice:
    # A slice that is "changing" cannot be deleted until it settles.
    state: Literal["absent", "waiting", "changing", "ready", "lost"]
    detail: str = ""
    hosts: list[Host] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Project:
    """Runs `gcloud compute` commands in one project, or in a dry run prints them."""

    name: str
    dry_run: bool

    def run(self, words: str, *arguments: str, stream: bool = False) -> str:
        command = ["compute", *words.split(), *arguments, f"--project={self.name}", "--quiet"]
        if self.dry_run:
            sys.stdout.write(shlex.join(["gcloud", *command]) + "\n")
            return ""
        return gcloud(command, stream)

    def describe(self, kind: str, name: str, *place: str) -> dict[str, Any] | None:
        """None only if the cloud says that it does not exist: any other error is raised."""
        try:
            return json.loads(self.run(f"{kind} describe", name, *place, "--format=json"))
        except Failed as error:
            if "NOT_FOUND" in str(error) or "was not found" in str(error):
                return None
            raise


class QueuedResource:
    """The Cloud TPU API: one request, which holds a node for each slice."""

    def __init__(self, job: Job) -> None:
        hardware, name = job.hardware, job.resource
        self.name, self.zone = name, f"--zone={hardware.zone}"
        flags = [
            f"--accelerator-type={hardware.tpu}",
            f"--runtime-version={hardware.generation.runtime}",
        ]
        if hardware.slices == 1:
            self.nodes = [name]
            flags += [f"--node-id={name}"]
        else:
            self.nodes = [f"{name}-{index}" for index in range(hardware.slices)]
            flags += [f"--node-count={hardware.slices}", f"--node-prefix={name}"]
        flags += ["--spot"] * hardware.spot + hardware.create_flags
        self.resources = [Resource("tpus queued-resources", [self.zone], flags, ["--force"])]
        self.planned_hosts = [
            Host("tpus tpu-vm", node, [self.zone, f"--worker={worker}"])
            for node in self.nodes
            for worker in range(hardware.hosts_per_slice)
        ]

    def look(self, project: Project) -> Slice:
        request = project.describe("tpus queued-resources", self.name, self.zone)
        if request is None:
            return Slice("absent")
        state = request["state"]["state"]
        if state in ("FAILED", "SUSPENDED"):
            error = request["state"].get("failedData", {}).get("error", {})
            return Slice("lost", f"{state} {error.get('message', '')}".strip())
        if state in ("ACCEPTED", "WAITING_FOR_RESOURCES"):
            return Slice("waiting", state)
        if state != "ACTIVE":
            return Slice("changing", state)
        for name in self.nodes:  # a node can go before the request shows it
            node = project.describe("tpus tpu-vm", name, self.zone) or {"state": "TERMINATED"}
            if node["state"] != "READY":
                lost = node["state"] in ("PREEMPTED", "TERMINATED", "STOPPED")
                return Slice("lost" if lost else "waiting", f"{name} is {node['state']}")
        return Slice("ready", hosts=self.planned_hosts)


class InstanceGroup:
    """Compute Engine: a template, a policy that joins the hosts into a slice, and a group."""

    def __init__(self, job: Job) -> None:
        hardware, name = job.hardware, job.resource
        self.name, self.zone, self.size = name, f"--zone={hardware.zone}", hardware.hosts_per_slice
        template = [
            f"--machine-type={hardware.generation.machine}-{hardware.chips // self.size}t",
            "--maintenance-policy=TERMINATE",
            "--image-project=ubuntu-os-accelerator-images",
            f"--image-family={hardware.generation.image}",
            "--boot-disk-size=200GB",
            "--scopes=cloud-platform",
        ]
        if hardware.spot:
            template += ["--provisioning-model=SPOT", "--instance-termination-action=STOP"]
        self.resources = [Resource("instance-templates", [], template + hardware.create_flags)]
        group = [
            f"--size={self.size}",
            f"--template={name}",
            "--default-action-on-vm-failure=do-nothing",
        ]
        if self.size > 1:
            region = hardware.zone.rsplit("-", 1)[0]
            policy = ["--type=high-throughput", f"--accelerator-topology={hardware.topology}"]
            place = [f"--region={region}"]
            self.resources += [
                Resource("resource-policies", place, policy, create_verb="create workload-policy")
            ]
            path = f"projects/{job.project}/regions/{region}/resourcePolicies/{name}"
            group += ["--target-size-policy-mode=bulk", f"--workload-policy={path}"]
        self.resources += [Resource("instance-groups managed", [self.zone], group)]
        # The group chooses the real names.
        self.planned_hosts = [Host("", f"{name}-HOST{n}", [self.zone]) for n in range(self.size)]

    def look(self, project: Project) -> Slice:
        group = project.describe("instance-groups managed", self.name, self.zone)
        if group is None:
            return Slice("absent")
        listing = ("instance-groups managed list-instances", self.name, self.zone, "--format=json")
        states = {
            instance["instance"].rsplit("/", 1)[-1]: instance.get("instanceStatus")
            for instance in json.loads(project.run(*listing))
            if "instance" in instance
        }
        if group["targetSize"] < self.size:
            return Slice("lost", "hosts have been deleted")
        for name, state in states.items():
            if state in ("STOPPING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED"):
                return Slice("lost", f"{name} is {state}")
        running = sorted(name for name, state in states.items() if state == "RUNNING")
        if len(running) == self.size:
            return Slice("ready", hosts=[Host("", name, [self.zone]) for name in running])
        check = group["status"].get("bulkInstanceOperation", {}).get("lastProgressCheck", {})
        errors = [error["message"] for error in check.get("error", {}).get("errors", [])]
        return Slice("waiting", "; ".join([f"{len(running)} of {self.size} hosts", *errors]))


APIS: dict[str, type[QueuedResource | InstanceGroup]] = {
    "tpu": QueuedResource,
    "compute": InstanceGroup,
}
