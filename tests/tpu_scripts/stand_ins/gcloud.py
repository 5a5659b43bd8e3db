"""A stand-in for gcloud. A resource is a JSON file under $CLOUD, and a host is a home folder.

It accepts only flags that the gcloud reference lists, and keeps the cloud's rules on what may
be deleted when. $CLOUD/faults holds patterns: a command that matches one fails.
"""

# It starts a thousand times in a test run, so it avoids pathlib, shutil and subprocess.
# ruff: noqa: PTH103, PTH105, PTH107, PTH110, PTH123
import json
import os
import re
import sys

CLOUD = os.environ["CLOUD"]
REQUEST, NODE, GROUP = "tpus queued-resources", "tpus tpu-vm", "instance-groups managed"
TEMPLATE, POLICY = "instance-templates", "resource-policies"
# (command group, verb): (required flags, optional flags)
FLAGS = {
    (REQUEST, "create"): (
        "zone accelerator-type runtime-version",
        "node-id node-count node-prefix spot reserved",
    ),
    (REQUEST, "describe"): ("zone", ""),
    (REQUEST, "delete"): ("zone", "force"),
    (NODE, "describe"): ("zone", ""),
    (NODE, "ssh"): ("zone command", "worker ssh-flag"),
    (NODE, "scp"): ("zone", "worker"),
    (TEMPLATE, "create"): (
        "machine-type maintenance-policy image-family image-project",
        "provisioning-model instance-termination-action boot-disk-size scopes",
    ),
    (TEMPLATE, "describe"): ("", ""),
    (TEMPLATE, "delete"): ("", ""),
    (POLICY, "create workload-policy"): ("region type accelerator-topology", ""),
    (POLICY, "describe"): ("region", ""),
    (POLICY, "delete"): ("region", ""),
    (GROUP, "create"): (
        "zone size template",
        "target-size-policy-mode default-action-on-vm-failure workload-policy",
    ),
    (GROUP, "describe"): ("zone", ""),
    (GROUP, "list-instances"): ("zone", ""),
    (GROUP, "delete"): ("zone", ""),
    ("", "ssh"): ("zone command", "ssh-flag"),
    ("", "scp"): ("zone", ""),
}
HOSTS = {"v6e-8": 1, "v5p-8": 1, "v5p-16": 2}


def run(*command):
    assert os.spawnvp(os.P_WAIT, command[0], command) == 0


def path(kind, name):
    return f"{CLOUD}/resources/{kind}.{name}"


def read(file):
    with open(file) as text:
        return json.load(text)


def load(kind, name):
    if not os.path.exists(path(kind, name)):
        absent = "NOT_FOUND: " if kind.startswith("tpus") else "The resource was not found: "
        sys.exit(f"ERROR: {absent}{name}")
    return read(path(kind, name))


def save(kind, name, resource):
    with open(f"{CLOUD}/draft{os.getpid()}", "w") as file:
        json.dump(resource, file)
    os.replace(file.name, path(kind, name))


def create(kind, name, flags):
    if os.path.exists(path(kind, name)):
        sys.exit(f"ERROR: {name} already exists")
    hosts = []
    if kind == REQUEST:
        count = int(flags.get("node-count", 0))
        nodes = [f"{flags['node-prefix']}-{n}" for n in range(count)] or [flags["node-id"]]
        hosts = [f"{node}.{n}" for node in nodes for n in range(HOSTS[flags["accelerator-type"]])]
    if kind == GROUP:
        load(TEMPLATE, flags["template"])
        if flags["size"] != "1":
            load(POLICY, flags["workload-policy"].split("/resourcePolicies/")[1])
        hosts = [f"{name}-{os.urandom(2).hex()}{n}.0" for n in range(int(flags["size"]))]
    for index, host in enumerate(hosts):
        os.makedirs(f"{CLOUD}/hosts/{host}")
        with open(f"{CLOUD}/hosts/{host}/.place", "w") as file:
            json.dump({"HOST_INDEX": str(index), "HOST_COUNT": str(len(hosts))}, file)
    save(kind, name, {"hosts": hosts, "states": read(f"{CLOUD}/states")})


def delete(kind, name, flags):
    resource = load(kind, name)
    if kind in (TEMPLATE, POLICY) and os.path.exists(path(GROUP, name)):
        sys.exit(f"ERROR: {name} is in use by a group")
    state = resource["states"][0]
    if kind == REQUEST and (
        state == "PROVISIONING" or (state == "ACTIVE" and "force" not in flags)
    ):
        sys.exit(f"ERROR: cannot delete a request that is {state}")
    for host in resource["hosts"]:
        run("power-off", f"{CLOUD}/hosts/{host}")
        run("rm", "-rf", f"{CLOUD}/hosts/{host}")
    os.remove(path(kind, name))


def describe(kind, name):
    """Each look moves a resource on to its next state, until the last."""
    if kind == NODE:
        return {"state": "READY"}
    resource = load(kind, name)
    if len(resource["states"]) > 1:
        resource["states"].pop(0)
        save(kind, name, resource)
    if kind == REQUEST:
        state = {"state": resource["states"][0]}
        if state["state"] == "FAILED":
            state["failedData"] = {"error": {"message": "no more capacity in the zone"}}
        return {"state": state}
    return {"targetSize": len(resource["hosts"]), "status": {}}


def list_instances(name):
    group = load(GROUP, name)
    status = {"ACTIVE": "RUNNING", "SUSPENDED": "TERMINATED"}.get(group["states"][0], "STAGING")
    return [
        {"instance": f"zones/z/instances/{host.removesuffix('.0')}", "instanceStatus": status}
        for host in group["hosts"]
    ]


def home(name, flags):
    folder = f"{CLOUD}/hosts/{name}.{flags.get('worker', 0)}"
    if not os.path.exists(f"{folder}/.place"):
        sys.exit(f"ssh: cannot connect to {name}")
    return folder


def ssh(name, flags):
    """As with real SSH, none of the caller's variables reach the host."""
    folder = home(name, flags)
    environment = {"HOME": folder, "PATH": os.environ["PATH"], "CLOUD": CLOUD}
    print("SSH: Attempting to connect...", file=sys.stderr, flush=True)
    os.chdir(folder)
    os.execvpe("bash", ["bash", "-c", flags["command"]], environment | read(".place"))


def main(arguments):
    with open(f"{CLOUD}/calls", "a") as calls:
        calls.write(json.dumps(arguments) + "\n")
    if arguments == ["config", "get", "project"]:
        return print("test-project")
    if any(re.search(fault, " ".join(arguments)) for fault in read(f"{CLOUD}/faults")):
        sys.exit("ERROR: Quota exceeded.")
    words = " ".join(arguments[1:]) + " "
    [(kind, verb)] = [key for key in FLAGS if words.startswith(" ".join(key).strip() + " ")]
    rest = arguments[1 + len(f"{kind} {verb}".split()) :]
    names = [word for word in rest if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in rest if word.startswith("--"))
    required, optional = (set(text.split()) for text in FLAGS[kind, verb])
    assert required <= set(flags) <= required | optional | {"project", "quiet", "format"}, flags
    assert flags["project"] == "test-project"
    match verb.split()[0]:
        case "create":
            create(kind, *names, flags)
        case "delete":
            delete(kind, *names, flags)
        case "describe":
            print(json.dumps(describe(kind, *names)))
        case "list-instances":
            print(json.dumps(list_instances(*names)))
        case "ssh":
            ssh(*names, flags)
        case "scp":
            name, folder = names.pop().split(":")
            run("cp", *names, f"{home(name, flags)}/{folder}")
    return None


main(sys.argv[1:])
