"""A job's slice and hosts: create, set up, start, stop and delete them, on either API."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bundle
from clouds import APIS, Host, Project, Resource, Slice
from job import Failed, Job, Record, Refused, say

REMOTE = "reasonjax-job"  # in each host's home folder
CONNECTIONS = 32  # each is a gcloud process on the user's machine
ATTEMPTS = 15  # for a call that fails while a host boots or the network is down
DOCTOR_SECONDS = 1800
SAVE_SECONDS = 900


class Cluster:
    def __init__(self, record: Record, job: Job, poll_seconds: float, dry_run: bool) -> None:
        self.record, self.job = record, job
        self.poll_seconds, self.dry_run = poll_seconds, dry_run
        self.project = Project(job.project, dry_run)
        self.api = APIS[job.hardware.api](job)

    def look(self) -> Slice:
        if self.dry_run:
            return Slice("ready", hosts=self.api.planned_hosts)
        return self.api.look(self.project)

    def patiently[T](self, call: Callable[[], T]) -> T:
        for _ in range(ATTEMPTS - 1):
            try:
                return call()
            except Failed:
                time.sleep(self.poll_seconds)
        return call()

    def require_wanted(self) -> None:
        if self.record.outcome():
            raise Failed(f"{self.record.name} was stopped before it could start.")

    def require_no_results(self) -> None:
        if self.record.results_on_host.exists():
            raise Refused(
                f"Deleting the slice would lose the results in {REMOTE}/project on its host.\n"
                f"Copy them with gcloud's scp, then run `delete {self.record.name} --force`."
            )

    # The slice

    def exists(self, resource: Resource) -> bool:
        return self.project.describe(resource.kind, self.job.resource, *resource.place) is not None

    def create(self) -> list[Host]:
        """Create whatever is missing, and wait for the hosts for as long as it takes."""
        if self.look().state == "lost":
            self.require_no_results()
            self.delete()
        for resource in self.api.resources:
            if self.dry_run or not self.exists(resource):
                say(f"Creating {resource.kind} {self.job.resource}.")
                flags = resource.place + resource.create_flags
                verb = f"{resource.kind} {resource.create_verb}"
                self.project.run(verb, self.job.resource, *flags)
        said = None
        while (found := self.patiently(self.look)).state != "ready":
            if found.state in ("absent", "lost"):
                raise Failed(f"The slice was not created: {found.detail or 'it has been deleted'}")
            if found.detail != said:
                say(f"Waiting for the slice: {found.detail}")
            said = found.detail
            self.require_wanted()
            time.sleep(self.poll_seconds)
        return found.hosts

    def delete(self) -> None:
        """Delete whichever of this job's resources exist, those that depend on others first."""
        while (found := self.look()).state == "changing":
            say(f"The slice cannot be deleted while it is {found.detail}. Waiting.")
            time.sleep(self.poll_seconds)
        for resource in reversed(self.api.resources):
            if self.dry_run or self.exists(resource):
                say(f"Deleting {resource.kind} {self.job.resource}.")
                flags = resource.place + resource.delete_flags
                self.project.run(f"{resource.kind} delete", self.job.resource, *flags)

    # The hosts

    def ssh(self, host: Host, command: str, stream: bool = False) -> str:
        flags = [*host.flags, f"--command={command}", "--ssh-flag=-oServerAliveInterval=30"]
        return self.project.run(f"{host.kind} ssh", host.name, *flags, stream=stream)

    def each[T](self, hosts: list[Host], call: Callable[[Host], T]) -> list[T]:
        with ThreadPoolExecutor(1 if self.dry_run else CONNECTIONS) as pool:
            return list(pool.map(call, hosts))

    def ask(self, hosts: list[Host], command: str) -> list[str]:
        """The last line that `command` prints on each host: gcloud may print before it."""
        replies = self.each(hosts, lambda host: self.ssh(host, command))
        return [reply.strip().rpartition("\n")[-1] for reply in replies]

    def states(self, hosts: list[Host], task: str = "job") -> list[str]:
        """For each host: running, idle, or the task's exit status."""
        if self.dry_run:
            return ["0"] * len(hosts)
        script = f"{REMOTE}/host.sh"
        command = f"if [ -f {script} ]; then bash {script} state {task}; else echo idle; fi"
        return self.ask(hosts, command)

    def log_tail(self, host: Host, task: str) -> str:
        return self.ssh(host, f"tail -n 30 {REMOTE}/{task}/log")

    def set_up(self, hosts: list[Host]) -> None:
        say(f"Setting up {len(hosts)} host(s).")

        def reach(host: Host) -> None:
            self.patiently(lambda: self.ssh(host, f"mkdir -p -m 700 {REMOTE}"))

        reach(hosts[0])  # alone, because gcloud may have to make and register an SSH key
        self.each(hosts[1:], reach)
        with tempfile.TemporaryDirectory() as folder:
            settings = Path(folder) / "settings.sh"
            settings.touch(mode=0o600)
            settings.write_bytes(bundle.settings(self.job))
            files = [str(bundle.SCRIPTS / "host.sh"), str(self.record.archive), str(settings)]
            self.each(
                hosts,
                lambda host: self.project.run(
                    f"{host.kind} scp", *files, f"{host.name}:{REMOTE}/", *host.flags
                ),
            )
        self.ask(hosts, f"bash {REMOTE}/host.sh setup")

    def start(self, hosts: list[Host], task: str) -> None:
        self.require_wanted()
        say(f"Starting the {task}.")
        self.ask(hosts, f"bash {REMOTE}/host.sh start {task}")

    def run_doctor(self, hosts: list[Host]) -> None:
        """Detached like the job, since a TPU starts only when all of its hosts take part."""
        self.start(hosts, "doctor")
        deadline = time.monotonic() + DOCTOR_SECONDS
        while set(states := self.patiently(lambda: self.states(hosts, "doctor"))) != {"0"}:
            failed = [n for n, state in enumerate(states) if state not in ("0", "running")]
            if failed or time.monotonic() > deadline:
                self.ask(hosts, f"bash {REMOTE}/host.sh signal doctor KILL")
                index = failed[0] if failed else states.index("running")
                log = self.log_tail(hosts[index], "doctor")
                raise Failed(
                    f"`reasonjax doctor` did not pass on host {index}:\n{log}"
                    "If the job avoids the fault, launch again with --no-doctor."
                )
            self.require_wanted()
            time.sleep(self.poll_seconds)

    def bring_up(self) -> None:
        """From any state but a running job, to a running job."""
        hosts = self.create()
        self.set_up(hosts)
        if self.job.doctor:
            self.run_doctor(hosts)
        if self.job.on_host_disk:
            self.record.results_on_host.touch()
        self.start(hosts, "job")

    def halt(self, hosts: list[Host]) -> None:
        """Ask the job to save and stop, and kill it if it does not."""
        if not self.dry_run and "running" not in self.states(hosts):
            return
        say("Asking the job to save and stop.")
        self.ask(hosts, f"bash {REMOTE}/host.sh signal job TERM")
        deadline = time.monotonic() + SAVE_SECONDS
        while "running" in self.states(hosts):
            if time.monotonic() > deadline:
                say("The job did not stop. Killing it; it will resume from its last checkpoint.")
                self.ask(hosts, f"bash {REMOTE}/host.sh signal job KILL")
            time.sleep(self.poll_seconds)
