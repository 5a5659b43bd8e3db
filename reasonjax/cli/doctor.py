"""`reasonjax doctor`: list devices and versions, and check the kernels on this hardware."""

import json
import platform
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any, Literal

from reasonjax.config import parse_flags

PACKAGES = ("reasonjax", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclass(frozen=True)
class Doctor:
    """List devices and versions, and compare each kernel with its reference. Exits 1 on a fault."""

    kernels: Literal["all", "auto", "pallas", "xla"] = "all"
    """Which implementations to check."""
    json: bool = False
    """Print one JSON object."""


def main(arguments: list[str]) -> None:
    flags = parse_flags(Doctor, arguments, prog="reasonjax doctor")
    from reasonjax.kernels.check import check_kernels
    from reasonjax.sharding import hosts

    hosts.start()
    machine = _describe_machine()
    if not flags.json:  # first, so that it is on the screen even if a kernel ends the process
        _print_machine(machine)
    checks = check_kernels() if flags.kernels == "all" else check_kernels([flags.kernels])
    if flags.json:
        listed = [asdict(check) | {"passed": check.passed} for check in checks]
        print(json.dumps(machine | {"checks": listed}))
    else:
        for check in checks:
            verdict = f"FAILED: {check.failure}"
            if check.passed:
                verdict = f"ok: values {check.value_error:.0e}"
                if check.gradient_error is not None:
                    verdict += f", gradients {check.gradient_error:.0e}"
            print(f"{check.kernel:17}{check.implementation:8}{check.dtype:10}{verdict}")
    if failed := {check.implementation for check in checks if not check.passed}:
        auto_is_xla = machine["platform"] == "cpu" and "auto" in failed
        remedy = "reference" if "xla" in failed or auto_is_xla else "xla"
        print(f"Some kernels fail here. Train with --kernels {remedy}.", file=sys.stderr)
        sys.exit(1)


def _describe_machine() -> dict[str, Any]:
    import jax

    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "platform": jax.default_backend(),
        "host": jax.process_index(),
        "hosts": jax.process_count(),
        "devices": dict(Counter(device.device_kind for device in jax.devices())),
        "local_devices": jax.local_device_count(),
        "versions": versions,
    }


def _print_machine(machine: dict[str, Any]) -> None:
    devices = ", ".join(f"{count} x {kind}" for kind, count in machine["devices"].items())
    print(f"Devices: {devices}; {machine['local_devices']} on this host")
    print(f"Hosts: {machine['hosts']}; this is number {machine['host']}")
    print("Versions:", ", ".join(" ".join(pair) for pair in machine["versions"].items()))
    interpreted = "" if machine["platform"] == "tpu" else " With no TPU, Pallas is interpreted."
    print(f"\nEach kernel's largest relative error.{interpreted}", flush=True)
