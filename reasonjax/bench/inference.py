"""`reasonjax bench inference`: time the engine on three workloads, beside the roofline."""

import dataclasses
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reasonjax.bench.counts import Counts
from reasonjax.bench.devices import Ceilings, describe_devices, get_ceilings
from reasonjax.bench.inference_workloads import (
    WORKLOADS,
    InferenceBench,
    RequestSet,
    build_requests,
)
from reasonjax.bench.random_model import create_random_model
from reasonjax.bench.shapes import parts
from reasonjax.errors import UserError
from reasonjax.model import Model, default_compute, read_spec
from reasonjax.nn.fit import choose_layout, choose_rollout_layout
from reasonjax.nn.params import Compute
from reasonjax.nn.spec import ModelSpec
from reasonjax.progress import get_console
from reasonjax.sampler import InferenceEngine, Sampling
from reasonjax.sampler.engine import create_engine, get_request_seed
from reasonjax.sampler.stats import EngineStats, collect_engine_stats
from reasonjax.sampler.weights import unstack_layers
from reasonjax.sharding import hosts
from reasonjax.sharding.layout import Layout, device_memory, slice_count


class StepRecord(NamedTuple):
    """One call of `InferenceEngine.run_step`."""

    end_seconds: float  # since the requests were queued
    has_prefill: bool
    token_counts: np.ndarray  # that each request gained


@dataclasses.dataclass(frozen=True)
class Roofline:
    """The FLOPs and bytes that no implementation avoids: shared tokens count once."""

    counts: Counts
    itemsize: int
    replica_count: int
    ceilings: Ceilings

    def get_seconds(self, flops: Any, byte_count: Any) -> Any:
        """Return the time at the slower ceiling. The arguments may be arrays."""
        flop_rate, byte_rate, _ = self.ceilings
        return np.maximum(flops / flop_rate, byte_count / byte_rate)

    def count_prefill(self, requests: RequestSet) -> tuple[float, float]:
        """Return FLOPs and bytes. A prompt's last token belongs to the first decode step."""
        prompt_count, length = requests.prompts.shape
        flops = np.cumsum(
            [0]
            + [2 * self.counts.matrices + self.counts.attention_flops(n) for n in range(1, length)]
        )
        shared_flops = flops[requests.prefix_length]
        total = shared_flops + prompt_count * (flops[-1] - shared_flops)
        return total, self.itemsize * self.replica_count * self.counts.matrices * (length > 1)

    def count_decode(
        self, requests: RequestSet, generated_counts: np.ndarray, token_counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return FLOPs and bytes for each decode step of one dispatch.

        Requests that had `generated_counts` tokens before it gain `token_counts` more.
        """
        counts, spec, ran = self.counts, self.counts.spec, np.flatnonzero(token_counts)
        offsets = np.arange(token_counts.max())[:, None]
        is_live = offsets < token_counts[ran]
        prompt_length, prefix_length = requests.prompts.shape[1], requests.prefix_length
        contexts = (prompt_length + generated_counts[ran] + offsets) * is_live
        prompt_indices = requests.prompt_indices[ran]
        prompt_counts = np.array([len(np.unique(prompt_indices[row])) for row in is_live])
        live_counts = is_live.sum(1)
        # Only the layers without a sliding window are credited with sharing.
        duplicates = (live_counts - prompt_counts) * (prompt_length - 1)
        duplicates += (prompt_counts - 1) * prefix_length
        windowed_count = len(spec.windowed_layers) if spec.window else 0
        windowed_keys = windowed_count * np.minimum(contexts, spec.window or 0).sum(1)
        full_count = spec.layers - windowed_count
        keys = full_count * contexts.sum(1) + windowed_keys
        weights = counts.matrices + counts.table
        flops = 2.0 * weights * live_counts + 4.0 * spec.heads * spec.head_dim * keys
        values = np.minimum(self.replica_count, live_counts) * weights
        values += (keys - full_count * duplicates) * counts.keys_values
        return flops, self.itemsize * values


def bench_inference(settings: InferenceBench) -> dict[str, Any]:
    """Return what `--json` prints. Every host calls this."""
    hosts.start()
    spec = read_spec(settings.model)
    workloads = {
        name: build_requests(name, settings, spec.vocab_size)
        for name in settings.workload or WORKLOADS
    }
    for name, requests in workloads.items():
        if (length := requests.prompts.shape[1] + requests.lengths.max()) > spec.context:
            raise UserError(
                f"The {name} workload needs {length:,} positions, and the model's context is "
                f"{spec.context:,}. Lower the prompt, prefix or response lengths."
            )
    layout = choose_layout(settings.layout or "auto", spec, jax.device_count(), slice_count())
    if not settings.layout:
        layout = choose_rollout_layout(spec, layout, device_memory() or math.inf)
    compute = default_compute(spec, settings.dtype, kernels=settings.kernels)
    ceilings, itemsize = get_ceilings(compute), jnp.dtype(compute.dtype).itemsize
    roofline = Roofline(Counts(spec, 0), itemsize, parts(layout, "rows"), ceilings)
    engine = create_engine(_create_policy(spec, compute, layout), settings.requests)
    results = []
    for name, requests in workloads.items():
        get_console(stderr=True).print(f"Timing the {name} workload.")
        warmup, _ = _run_requests(engine, requests)
        steps, stats = _run_requests(engine, requests)
        compile_seconds = max(warmup[-1].end_seconds - steps[-1].end_seconds, 0)
        summary = summarize_run(requests, steps, stats, roofline)
        results.append({"workload": name, **summary, "compile_seconds": compile_seconds})
    return {
        "format": 1,
        "settings": dataclasses.asdict(settings) | {"layout": str(layout), "dtype": compute.dtype},
        "measured_on": describe_devices(),
        "slot_count": engine.config.slot_count * roofline.replica_count,
        "ceilings": ceilings._asdict(),
        "results": results,
    }


def summarize_run(
    requests: RequestSet, steps: list[StepRecord], stats: EngineStats, roofline: Roofline
) -> dict[str, Any]:
    """Return one workload's figures. Bandwidth is taken from the steps without prefill."""
    generated_counts = np.zeros_like(requests.lengths)
    first_token_seconds = np.zeros(len(generated_counts))
    roofline_seconds = roofline.get_seconds(*roofline.count_prefill(requests))
    decode_bytes = decode_seconds = seconds = 0.0
    for step in steps:
        flops, byte_counts = roofline.count_decode(requests, generated_counts, step.token_counts)
        roofline_seconds += roofline.get_seconds(flops, byte_counts).sum()
        if not step.has_prefill:
            decode_bytes += float(byte_counts.sum())
            decode_seconds += step.end_seconds - seconds
        first_token_seconds[(generated_counts == 0) & (step.token_counts > 0)] = step.end_seconds
        generated_counts += step.token_counts
        seconds = step.end_seconds
    bandwidth = decode_bytes / decode_seconds if decode_seconds else None
    return {
        "seconds": seconds,
        "tokens_per_second": stats.generated_tokens / seconds,
        "slot_utilization": stats.slot_utilization,
        "saturated_slot_utilization": stats.saturated_slot_utilization,
        "first_token_median_seconds": float(np.median(first_token_seconds)),
        "first_token_p99_seconds": float(np.percentile(first_token_seconds, 99)),
        "roofline_seconds": float(roofline_seconds),
        "over_roofline": seconds / float(roofline_seconds),
        "decode_bytes_per_second": bandwidth,
        "decode_bandwidth_fraction": bandwidth and bandwidth / roofline.ceilings.bytes_per_second,
        **dataclasses.asdict(stats),
    }


def _create_policy(spec: ModelSpec, compute: Compute, layout: Layout) -> Model:
    """Return a model with one copy of its weights, which leaves the KV pool its real size."""
    mesh = layout.mesh()
    model = create_random_model(spec, compute, mesh, mesh, compute.dtype)
    stacks = model.params.weights.pop("layers")
    with jax.set_mesh(mesh):
        return dataclasses.replace(model, params=unstack_layers(model.params, stacks))


def _run_requests(
    engine: InferenceEngine, requests: RequestSet
) -> tuple[list[StepRecord], EngineStats]:
    """Run from an empty pool. Scheduling is deterministic, so a second run compiles nothing."""
    engine.reset()
    seed, indices = get_request_seed(jax.random.key(0)), {}
    for index, length in enumerate(requests.lengths.tolist()):
        prompt = requests.prompts[requests.prompt_indices[index]].tolist()
        request_id = engine.add_request(
            prompt, Sampling(), seed=seed._replace(stream=index), max_tokens=length
        )
        indices[request_id] = index
    steps, started = [], time.perf_counter()
    with collect_engine_stats() as stats:
        while engine.has_unfinished_requests:
            prefill_tokens, token_counts = stats.prefill_tokens, np.zeros_like(requests.lengths)
            for output in engine.run_step():
                token_counts[indices[output.request_id]] = len(output.new_tokens)
            has_prefill = stats.prefill_tokens > prefill_tokens
            steps.append(StepRecord(time.perf_counter() - started, has_prefill, token_counts))
    return steps, stats
