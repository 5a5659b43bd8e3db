"""Peak memory of whole processes, each of which runs this file as a script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TOKEN_MIB = 2 * 2 * 2 * 32 * 4 / 2**20  # keys and values, layers, heads, head size, float32


def read_status_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure_generation(prompt_lengths, max_tokens):
    """Return the peak MiB of the process and of its device arrays, and the tokens prefilled."""
    import jax
    import numpy as np

    from reasonjax.sampler import Sampling, generate
    from reasonjax.sampler.engine import InferenceEngine
    from reasonjax.sampler.stats import collect_engine_stats
    from tests import tiny
    from tests.sampler.reference import with_end_ids

    model, random = with_end_ids(tiny.model(context=32768, head_dim=32)), np.random.default_rng(0)
    prompts = [random.integers(3, 20, length).tolist() for length in prompt_lengths]
    run_step, samples = InferenceEngine.run_step, []

    def run_measured_step(engine):
        outputs = run_step(engine)
        samples.append(sum(array.nbytes for array in jax.live_arrays()) / 2**20)
        return outputs

    InferenceEngine.run_step = run_measured_step
    with collect_engine_stats() as stats:
        generate(model, prompts, Sampling(max_tokens), key=jax.random.key(0))
    assert stats.generated_tokens == len(prompts) * max_tokens
    return {
        "peak": read_status_mib("VmHWM"),
        "arrays": max(samples),
        "prefill": stats.prefill_tokens,
    }


def measure_in_process(prompt_lengths, max_tokens):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-P", __file__, json.dumps([prompt_lengths, max_tokens])]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_memory_is_linear_in_response_length():
    short, long = (measure_in_process([10], length) for length in (1024, 16384))
    cache_mib = 16384 * TOKEN_MIB
    # A pool is a power of two; the rest is the host's lists and the compiler's own variation.
    assert long["arrays"] < 2 * cache_mib + 1
    assert long["peak"] - short["peak"] < 2 * cache_mib + 64


def test_a_long_prompt_among_short_ones_costs_no_more_than_the_two_apart():
    lengths = [[8000], [20] * 200, [20] * 100 + [8000] + [20] * 100]
    long, short, mixed = (measure_in_process(prompts, 16) for prompts in lengths)
    assert mixed["arrays"] <= long["arrays"] + short["arrays"]
    assert mixed["peak"] < max(long["peak"], short["peak"]) + long["arrays"] + 64
    assert mixed["prefill"] <= 8000 + 200 * 20


if __name__ == "__main__":
    print(json.dumps(measure_generation(*json.loads(sys.argv[1]))))
