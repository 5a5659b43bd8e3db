"""Run reasonjax on a Google Cloud TPU slice.

    python tpu.py launch NAME --tpu v6e-16 --zone ZONE -- train grpo --out gs://BUCKET/run

The modules beside this file need only the standard library, git and gcloud.
"""

import argparse
import contextlib
import os
import secrets
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import bundle
import watcher
from clouds import APIS, gcloud
from cluster import REMOTE, Cluster
from job import Failed, Hardware, Job, Record, Refused, records_folder, say


def open_cluster(record: Record, options: argparse.Namespace) -> Cluster:
    return Cluster(record, record.load(), options.poll, options.dry_run)


def default_project(dry_run: bool) -> str:
    project = "PROJECT" if dry_run else gcloud(["config", "get", "project"]).strip()
    if not project:
        raise Refused("gcloud has no default project. Pass --project.")
    return project


def requested_job(record: Record, options: argparse.Namespace) -> Job:
    api = options.api or ("compute" if options.tpu.startswith("tpu7x") else "tpu")
    hardware = Hardware(
        options.tpu, options.zone, api, options.slices, options.spot, options.create_flag
    )
    if record.file.exists():
        earlier = record.load()
        resource, project = earlier.resource, earlier.project
        if hardware != earlier.hardware or options.project not in (None, project):
            raise Refused(
                f"{record.name} already names another slice ({earlier.hardware}, in {project}).\n"
                "Delete it first, or choose another name."
            )
    else:
        resource = f"{record.name}-{secrets.token_hex(4)}"
        project = options.project or default_project(options.dry_run)
    folder = bundle.git(Path.cwd(), "rev-parse", "--show-prefix")
    extras = options.env, options.install, not options.no_doctor, os.getenv("REASONJAX_BLOCKS")
    job = Job(resource, project, hardware, options.arguments, folder, *extras)
    job.check()
    return job


def launch(record: Record, options: argparse.Namespace) -> None:
    """create a slice, or reuse NAME's; set it up; start the job given after --"""
    with record.lock(wait=False):
        job = requested_job(record, options)
        cluster = Cluster(record, job, options.poll, options.dry_run)
        if "running" in cluster.states(cluster.look().hosts):
            raise Refused(f"{record.name} is still running. Stop it first.")
        bundle.pack(job, record.archive)
        record.save(job)
        cluster.bring_up()
    if not options.dry_run:
        say(f"{record.name} is running. `watch` restarts it after a preemption; `logs` shows it.")


def status(record: Record, options: argparse.Namespace) -> None:
    """show the slice and the job on each host; without NAME, every job"""
    cluster = open_cluster(record, options)
    job, found = cluster.job, cluster.look()
    print(f"{record.name}: {job.hardware.tpu} in {job.hardware.zone}, named {job.resource}")
    print(f"  slice: {found.state} {found.detail}".rstrip())
    states = cluster.states(found.hosts)
    print(f"  job: {record.outcome() or (watcher.verdict(states) if states else 'not running')}")
    for index, state in enumerate(states):
        state = f"exited with {state}" if state.isdigit() else state
        print(f"  host {index} ({found.hosts[index].name}): {state}")


def logs(record: Record, options: argparse.Namespace) -> None:
    """print a host's log"""
    cluster = open_cluster(record, options)
    found, log, index = cluster.look(), f"{REMOTE}/job/log", options.host
    if not found.hosts:
        raise Failed(f"The slice is {found.state}, so it has no logs.")
    if index is None:  # JAX chooses the host that reports progress; its log is the longest
        sizes = [int(size) for size in cluster.ask(found.hosts, f"cat {log} | wc -c")]
        index = sizes.index(max(sizes))
    if index >= len(found.hosts):
        raise Refused(f"--host is {index}; the hosts are 0 to {len(found.hosts) - 1}.")
    follow = "-F " if options.follow else ""
    cluster.ssh(found.hosts[index], f"tail {follow}-n {options.lines} {log}", stream=True)


def stop(record: Record, options: argparse.Namespace) -> None:
    """save and stop the job, and end its watcher; the slice stays"""
    cluster = open_cluster(record, options)
    record.end("stopped")
    with record.lock(wait=True):
        cluster.halt(cluster.look().hosts)


def delete(record: Record, options: argparse.Namespace) -> None:
    """save and stop the job, then delete all that launch created"""
    cluster = open_cluster(record, options)
    if not options.force:
        cluster.require_no_results()
    record.end("stopped")
    with record.lock(wait=True):
        if not options.force:
            try:
                cluster.halt(cluster.look().hosts)
            except Failed as error:  # a host out of reach must not keep the slice running
                say(f"Could not stop the job first. {error}")
        remove(cluster)


def remove(cluster: Cluster) -> None:
    cluster.delete()
    shutil.rmtree(cluster.record.folder)


def watch(record: Record, options: argparse.Namespace) -> None:
    """wait for the job to end; after a preemption, recreate the slice and resume"""
    cluster = open_cluster(record, options)
    cluster.job.environment()  # a restart will need the values
    if options.delete and not cluster.job.in_bucket:
        raise Refused("--delete would lose the results, which are in a host's files or log alone.")
    with record.lock(wait=False):
        outcome = watcher.watch(cluster, options.restarts)
        if options.delete and outcome != "stopped":
            cluster.require_no_results()
            remove(cluster)
    if outcome not in ("finished", "stopped"):
        raise Failed(f"{record.name}: {outcome}")
    print(f"{record.name}: {outcome}")


def at_least[N: (int, float)](lowest: N) -> Callable[[str], N]:
    def number(text: str) -> N:
        value = type(lowest)(text)
        if not lowest <= value < float("inf"):
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return value

    return number


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    flag = {}
    for run in (launch, status, logs, watch, stop, delete):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run, dry_run=False)
        flag[run] = command.add_argument
        flag[run]("name", metavar="NAME", nargs="?" if run is status else None)
        flag[run]("--poll", type=at_least(0.0), default=20.0, help="seconds between checks (20)")
    for run in (launch, stop, delete):
        flag[run]("--dry-run", action="store_true", help="print the gcloud commands; run none")

    flag[launch]("--tpu", required=True, help="such as v6e-16, v5p-64, v5litepod-8 or tpu7x-32")
    flag[launch]("--zone", required=True)
    flag[launch]("--project", help="default: gcloud's")
    flag[launch]("--api", choices=APIS, help="the Cloud TPU API (default) or Compute Engine")
    flag[launch]("--slices", type=at_least(1), default=1)
    flag[launch]("--spot", action="store_true", help="cheaper, and may be preempted")
    flag[launch]("--no-doctor", action="store_true", help="start without `reasonjax doctor`")
    for name, value, purpose in [
        ("--env", "NAME", "send this variable, such as HF_TOKEN"),
        ("--install", "PACKAGE", "also install this, such as wandb"),
        ("--create-flag", "FLAG", "pass this to gcloud, as in --create-flag=--reserved"),
    ]:
        flag[launch](name, metavar=value, help=purpose, action="append", default=[])
    flag[logs]("--host", type=at_least(0), help="default: the one that reports progress")
    flag[logs]("--lines", type=at_least(0), default=100)
    flag[logs]("--follow", "-f", action="store_true")
    flag[watch]("--restarts", type=at_least(0), default=5, help="at most this many (5)")
    flag[watch]("--delete", action="store_true", help="delete the slice when the job is over")
    flag[delete]("--force", action="store_true", help="do not wait for a save or protect results")

    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    options.arguments = arguments[split + 1 :]
    return options


def run_command(options: argparse.Namespace) -> None:
    parent = records_folder()
    if options.name is None:
        files = sorted(parent.glob("*/job.json"))
        for file in files:
            status(Record(parent, file.parent.name), options)
        if not files:
            say("No jobs.")
        return
    record = Record(parent, options.name)
    if not options.dry_run:
        options.run(record, options)
        return
    with tempfile.TemporaryDirectory() as scratch:  # a dry run works on a copy of the record
        copy = Record(Path(scratch), options.name)
        if record.file.exists():
            shutil.copytree(record.folder, copy.folder)
        options.run(copy, options)


def remind_of_cost(options: argparse.Namespace) -> None:
    if options.run in (status, logs) or options.dry_run:
        return
    with contextlib.suppress(Refused):  # no record, so nothing was created
        job = Record(records_folder(), options.name).load()
        say(
            f"{job.resource} may be running or queued. It costs money until you delete it:\n  "
            + shlex.join(["python", sys.argv[0], "delete", options.name])
        )


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    try:
        run_command(options)
    except (Refused, Failed) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, Refused) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        remind_of_cost(options)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
