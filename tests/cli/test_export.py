import os
import socket
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_hosts_are_joined_before_anything_starts_jax(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = {"COORDINATOR": address, "PROCESSES": "1", "PROCESS_ID": "0"}
    environment = os.environ | {f"REASONJAX_{name}": value for name, value in hosts.items()}
    command = [sys.executable, "-m", "reasonjax", "export", "tiny", str(tmp_path / "out")]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 2 and "tiny has no weights" in run.stderr, run.stderr
