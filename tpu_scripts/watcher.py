"""Follow a job to its end, restarting it when the cloud, and not the job, was at fault."""

import time

from cluster import Cluster
from job import Failed, say

# Saved on SIGTERM; ended by SIGTERM before it could; cut off by a reboot or never started.
INTERRUPTED = {"75", "143", "idle"}
# Hosts fail before the cloud reports their preemption, so a failure must last this many polls.
CONFIRMATIONS = 6


def verdict(states: list[str]) -> str:
    """The job's state, from each host's. One interrupted host makes the others fail."""
    if INTERRUPTED.intersection(states):
        return "interrupted"
    if set(states) - {"0", "running"}:
        return "crashed"
    return "running" if "running" in states else "finished"


def observe(cluster: Cluster) -> str:
    if outcome := cluster.record.outcome():
        return outcome
    found = cluster.look()
    if found.state == "ready":
        return verdict(cluster.states(found.hosts))
    return {"lost": "preempted", "absent": "missing"}.get(found.state, "waiting")


def next_event(cluster: Cluster) -> str:
    """Wait until the job is finished, stopped, crashed, interrupted, preempted or missing."""
    failures = 0
    while True:
        state = cluster.patiently(lambda: observe(cluster))
        failures = failures + 1 if state in ("crashed", "interrupted") else 0
        if failures == CONFIRMATIONS or (not failures and state not in ("running", "waiting")):
            return state
        time.sleep(cluster.poll_seconds)


def report_crash(cluster: Cluster) -> None:
    hosts = cluster.look().hosts
    for index, state in enumerate(cluster.states(hosts)):
        if state not in ("0", "running"):
            say(f"Host {index} exited with {state}:\n{cluster.log_tail(hosts[index], 'job')}")
            break
    cluster.halt(hosts)


def watch(cluster: Cluster, restarts: int) -> str:
    """Return how the job ended: finished, stopped, crashed or abandoned."""
    used, creating = 0, False
    while (event := next_event(cluster)) in ("preempted", "interrupted", "missing"):
        if event == "missing" and not creating:
            # Preemption leaves a trace. Somebody deleted this slice, and meant to.
            raise Failed("The slice does not exist. Launch again to create it.")
        if used == restarts:
            say(f"The job was {event}, and all {restarts} restarts are used. Giving up.")
            return "abandoned"
        used += 1
        say(f"The job was {event}. Restart {used} of {restarts}.")
        try:
            creating = True
            cluster.halt(cluster.look().hosts)
            cluster.bring_up()
            creating = False
        except Failed as error:  # no capacity, or preempted again: the next look tells
            say(str(error))
            time.sleep(cluster.poll_seconds)
    cluster.record.end(event)
    if event == "crashed":
        report_crash(cluster)
    return event
