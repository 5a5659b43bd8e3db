import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Simulated devices, so that any test can build a mesh.
jax.config.update("jax_num_cpu_devices", 8)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Tests and their subprocesses share compiled programs, and leave the user's own cache alone.
_compiled = str(Path(__file__).parents[1] / ".jax_cache")
os.environ["JAX_COMPILATION_CACHE_DIR"] = _compiled
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
jax.config.update("jax_compilation_cache_dir", _compiled)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """Public data sets, which are not part of the repository."""
    folder = Path(os.environ.get("REASONJAX_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("public data sets are absent: set REASONJAX_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def launch():
    """Start a command as `hosts` real processes on loopback."""
    started = []

    def start(arguments, hosts=1, devices=1, program=("-m", "reasonjax"), last_host=None):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        for host in range(hosts):
            variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
            if hosts > 1:
                variables |= {"REASONJAX_COORDINATOR": address, "REASONJAX_PROCESSES": str(hosts)}
                variables |= {"REASONJAX_PROCESS_ID": str(host)}
            if host == hosts - 1:
                variables |= last_host or {}
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(
                subprocess.Popen([sys.executable, *program, *arguments], env=variables, **output)
            )
        return started[-hosts:]

    yield start
    for process in started:
        process.kill()


def pytest_collection_modifyitems(items):
    """The recipes' slow tests are the longest. Started last, they would leave a worker idle."""
    items.sort(key=lambda item: item.path.parent.name != "recipes" or "slow" not in item.keywords)
