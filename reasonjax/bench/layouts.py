"""`reasonjax bench layouts`: time each layout on the devices present, beside the plan's figures."""

import dataclasses
import json
import statistics
import sys
import time
from typing import Any

import jax
from etils import epath

from reasonjax.bench.counts import Counts, model_flops
from reasonjax.bench.devices import describe_devices, detect_pod
from reasonjax.bench.display import plot_timings
from reasonjax.bench.hardware import CHIPS, Pod
from reasonjax.bench.plan import Estimate, plan
from reasonjax.bench.steps import Steps
from reasonjax.bench.workload import LayoutBench, Workload
from reasonjax.errors import UserError
from reasonjax.model import read_spec
from reasonjax.nn.fit import choose_layout
from reasonjax.nn.spec import ModelSpec
from reasonjax.run_folder.files import write_whole
from reasonjax.sharding import hosts
from reasonjax.sharding.layout import slice_count

_STAND_IN = "v6e"  # what the plan assumes of devices whose peaks are unknown


def bench_layouts(settings: LayoutBench) -> dict[str, Any]:
    """Time the layouts, and return what layouts.json holds. Every host calls this."""
    hosts.start()
    spec, devices = read_spec(settings.model), jax.device_count()
    pod = detect_pod()
    estimates = _estimates(settings, spec, pod)
    folder = epath.Path(hosts.on_writer(lambda: _new_folder(settings.out)))
    report: dict[str, Any] = {
        "format": 1,
        "model": settings.model,
        "workload": {one.name: getattr(settings, one.name) for one in dataclasses.fields(Workload)},
        "measured_on": describe_devices(),
        "estimated_for": describe_devices() if pod else f"{devices} x TPU {_STAND_IN}",
        "folder": str(folder),
        "results": [],
    }

    def save() -> None:
        write_whole(folder / "layouts.json", json.dumps(report, indent=2) + "\n")
        (folder / "layouts.png").write_bytes(plot_timings(report))

    for number, estimate in enumerate(estimates, 1):
        _say(f"Timing {estimate.layout} ({number} of {len(estimates)}).")
        record = estimate.record()
        result = {name: record.pop(name) for name in ("layout", "rollout_layout", "flags")}
        measured = _measure(settings, spec, estimate, pod, folder)
        report["results"].append(result | {"measured": measured, "estimated": record})
        report["results"].sort(key=lambda one: -(one["measured"] or {}).get("tokens_per_second", 0))
        hosts.on_writer(save)  # at once, since a spot slice may vanish before the last layout
    return report


def _estimates(settings: LayoutBench, spec: ModelSpec, pod: Pod | None) -> list[Estimate]:
    """The plan's entries for the layouts to time."""
    devices, slices = jax.device_count(), slice_count()
    named = [choose_layout(text, spec, devices, slices) for text in settings.layout]
    rollout = None
    if settings.rollout_layout:
        rollout = choose_layout(settings.rollout_layout, spec, devices, slices)
    for layout in filter(None, [*named, rollout]):
        layout.mesh()  # which refuses a layout that splits slices
    assumed = pod or Pod(CHIPS[_STAND_IN], devices)
    ranked = plan(spec, assumed, settings, rollout)
    if named:
        ranked = [estimate for estimate in ranked if estimate.layout in named]
    elif len(ranked) > settings.most:
        _say(f"Taking the plan's best {settings.most} of {len(ranked)} layouts; see --most.")
        ranked = ranked[: settings.most]
    if pod or rollout:
        return ranked
    # A rollout layout that suits a TPU says nothing about these devices.
    return [
        next(one for one in plan(spec, assumed, settings, layout) if one.layout == layout)
        for layout in (estimate.layout for estimate in ranked)
    ]


def _measure(
    settings: LayoutBench, spec: ModelSpec, estimate: Estimate, pod: Pod | None, folder: epath.Path
) -> dict[str, Any] | None:
    """One layout's figures, or None if it runs out of memory."""
    layout = estimate.layout
    jax.clear_caches()  # so that no layout borrows another's programs, or keeps their memory
    try:
        steps = Steps(spec, settings, layout, estimate.rollout_layout or layout)
        first, *later = (steps.step() for _ in range(1 + settings.repeats))
        update_bytes = steps.update_bytes()
        if settings.profile:
            with jax.profiler.trace(str(folder / f"profile/{layout}/host-{jax.process_index()}")):
                steps.step()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # a failed allocation may be either
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    rollout = statistics.median(timing.rollout_seconds for timing in later)
    update = statistics.median(timing.update_seconds for timing in later)
    seconds, flops = rollout + update, model_flops(Counts(spec, settings.lora_rank), settings)
    return {
        "step_seconds": seconds,
        "rollout_seconds": rollout,
        "update_seconds": update,
        "tokens_per_second": settings.answer_tokens / seconds,
        "mfu": flops / seconds / pod.peak_flops if pod else None,
        "update_bytes_per_chip": update_bytes * (pod.chip.devices if pod else 1),
        "compile_seconds": max(first.rollout_seconds + first.update_seconds - seconds, 0),
        "first_loss": first.loss,
    }


def _new_folder(out: str | None) -> str:
    folder = epath.Path(out or time.strftime("runs/layouts-%Y%m%d-%H%M%S"))
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty. Give --out a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}") from error
    return str(folder)


def _say(text: str) -> None:
    if hosts.is_writer():
        print(text, file=sys.stderr, flush=True)
