"""The plan and the timings, as tables and a plot."""

import io
import shlex
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from reasonjax.bench.hardware import GIB, USABLE, Pod
from reasonjax.bench.plan import Estimate

# For each result key, its title and format.
_INFERENCE_ROWS = {
    "tokens_per_second": ("tokens/s", ",.0f"),
    "seconds": ("seconds", ",.2f"),
    "compile_seconds": ("compilation, s (not included)", ",.1f"),
    "slot_utilization": ("slot utilization, of computed rows", ".1%"),
    "saturated_slot_utilization": ("slot utilization, while requests wait", ".1%"),
    "first_token_median_seconds": ("time to first token, median s", ",.3f"),
    "first_token_p99_seconds": ("time to first token, p99 s", ",.3f"),
    "prefill_tokens": ("prefilled tokens", ","),
    "cached_tokens": ("prompt tokens from the cache", ","),
    "preemptions": ("preemptions", ","),
    "over_roofline": ("time over the roofline", ".2f"),
    "decode_bandwidth_fraction": ("memory bandwidth used in decoding", ".1%"),
}


def show_plan(model: str, pod: Pod, estimates: list[Estimate], top: int) -> None:
    best, memory = estimates[0], pod.chip.memory / GIB
    print(
        f"{model} on {pod.slices} x {pod.chips} chips of {memory:.0f} GiB ({pod.chip.kinds[0]}).\n"
        "Every figure is an estimate from published peaks. A real step takes longer.\n"
        f"{sum(one.fits for one in estimates)} of {len(estimates)} layouts fit in "
        f"{USABLE:.0%} of a chip's memory."
    )
    _print_table(
        ["layout", "rollout layout", "slowest phase"],
        ["fits", "GiB/chip", "step s", "tokens/s", "MFU"],
        (
            [
                str(one.layout),
                str(one.rollout_layout or "-"),
                f"{one.slowest.name}: {one.slowest.bound}",
                "yes" if one.fits else "no",
                _gib(one.bytes_per_chip),
                _seconds(one.step_seconds),
                f"{one.tokens_per_second:,.0f}",
                f"{one.mfu:.0%}",
            ]
            for one in estimates[:top]
        ),
    )
    print(f"\nEstimates for {best.layout}:")
    _show_details(best)
    if best.fits:
        recipe = "grpo" if best.rollout_layout else "sft"
        print(f"\nreasonjax train {recipe} --model {shlex.quote(model)} {best.flags}")
    else:
        print("\nNo layout fits. Try a larger slice, --lora-rank 16, or a shorter --row-length.")


def _show_details(estimate: Estimate) -> None:
    kinds = estimate.bytes_by_kind.items()
    _print_table(["memory"], ["GiB/chip"], ([kind, _gib(size)] for kind, size in kinds))
    _print_table(
        ["phase", "bound by"],
        ["compute s", "memory s", "network s"],
        (
            [phase.name, phase.bound, *map(_seconds, phase.seconds_by_resource.values())]
            for phase in estimate.phases
        ),
    )
    _print_table(
        ["phase", "collective"],
        ["GiB/chip", "s"],
        (
            [phase.name, one.name, _gib(one.bytes_per_chip), _seconds(one.seconds)]
            for phase in estimate.phases
            for one in phase.traffic
        ),
    )
    if estimate.engine:
        counts = ([name, f"{value:,.0f}"] for name, value in estimate.engine.items())
        _print_table(["engine"], ["for each replica"], counts)


def show_timings(report: dict[str, Any]) -> None:
    def cells(measured: dict[str, Any] | None) -> list[str]:
        if measured is None:
            return ["out of memory", *[""] * 5]
        return [
            f"{measured['tokens_per_second']:,.0f}",
            "-" if measured["mfu"] is None else f"{measured['mfu']:.1%}",
            *(_seconds(measured[f"{name}_seconds"]) for name in ("compile", "rollout", "step")),
            _gib(measured["update_bytes_per_chip"]),
        ]

    print(f"{report['model']}, measured on {report['measured_on']}.")
    if "simulated" in report["measured_on"]:
        print("Simulated devices share one CPU: these times do not rank layouts for a TPU.")
    print(f"The plan's columns are estimates for {report['estimated_for']}.")
    measured = ["tokens/s", "MFU", "compile s", "rollout s", "step s", "update\nGiB/chip"]
    _print_table(
        ["layout", "rollout layout"],
        [*measured, "plan:\nstep s", "plan: update\nGiB/chip"],
        (
            [
                result["layout"],
                result["rollout_layout"] or "-",
                *cells(result["measured"]),
                _seconds(result["estimated"]["step_seconds"]),
                _gib(result["estimated"]["update_bytes_per_chip"]),
            ]
            for result in report["results"]
        ),
    )
    print(f"\nlayouts.json and layouts.png are in {report['folder']}.")


def show_inference(report: dict[str, Any]) -> None:
    settings, ceilings, results = report["settings"], report["ceilings"], report["results"]
    print(
        f"{settings['model']} in {settings['dtype']} on {report['measured_on']}, layout "
        f"{settings['layout']}: {settings['requests']} requests, {report['slot_count']} slots.\n"
        f"Ceilings, {ceilings['source']}: {ceilings['flops_per_second'] / 1e9:,.0f} GFLOP/s and "
        f"{ceilings['bytes_per_second'] / 1e9:,.1f} GB/s."
    )
    _print_table(
        [""],
        [result["workload"] for result in results],
        (
            [title, *("-" if row[key] is None else format(row[key], spec) for row in results)]
            for key, (title, spec) in _INFERENCE_ROWS.items()
        ),
    )


def plot_timings(report: dict[str, Any]) -> bytes:
    """A PNG of each layout's step time, measured and estimated."""
    from matplotlib.figure import Figure  # half a second that `plan` need not pay

    results = report["results"]
    names = [one["layout"] + ("" if one["measured"] else " (out of memory)") for one in results]
    figure = Figure(figsize=(10, 1.8 + 0.35 * len(results)), layout="constrained")
    # Estimates for a TPU and timings of a CPU cannot share a scale.
    alike = report["measured_on"] == report["estimated_for"]
    left, right = figure.subplots(1, 2, sharex=alike, sharey=True)
    rollout, update = (
        [one["measured"][name] if one["measured"] else 0 for one in results]
        for name in ("rollout_seconds", "update_seconds")
    )
    left.barh(names, rollout, label="rollout")
    left.barh(names, update, left=rollout, label="update")
    left.set(title=f"Measured on {report['measured_on']}", xlabel="seconds a step")
    right.barh(names, [one["estimated"]["step_seconds"] for one in results], color="grey")
    right.set(title=f"Estimated for {report['estimated_for']}", xlabel="seconds a step")
    left.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def _print_table(words: list[str], numbers: list[str], rows: Iterable[list[str]]) -> None:
    table = Table(*words, *(Column(name, justify="right") for name in numbers), box=None)
    for row in rows:
        table.add_row(*row)
    print()
    Console(width=200).print(table)  # a layout that is cut short cannot be copied


def _gib(size: float) -> str:
    return f"{size / GIB:,.3f}" if size < GIB else f"{size / GIB:,.1f}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g}" if seconds < 100 else f"{seconds:,.0f}"
