"""`reasonjax bench`: time kernels, inference, layouts or features on the devices present."""

import json
from dataclasses import dataclass

from reasonjax.bench.workload import LayoutBench
from reasonjax.config import parse_flags
from reasonjax.errors import unknown

BENCHMARKS = {
    "kernels": "time each implementation of the kernels",
    "inference": "time the inference engine, beside its roofline",
    "layouts": "time rollout and update steps under each layout",
    "features": "time every recipe and command, beside its arithmetic",
}


@dataclass(frozen=True, kw_only=True)
class LayoutFlags(LayoutBench):
    """Time real rollout and update steps under each layout, on random weights."""

    json: bool = False
    """Print layouts.json instead of a table."""


def main(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print("usage: reasonjax bench BENCHMARK [--help] ...\n")
        print("\n".join(f"  {name:11}{purpose}" for name, purpose in BENCHMARKS.items()))
    elif name == "kernels":
        from reasonjax.bench import kernels

        kernels.run(parse_flags(kernels.KernelBench, rest, "reasonjax bench kernels"))
    elif name == "inference":
        _run_inference(rest)
    elif name == "layouts":
        _layouts(parse_flags(LayoutFlags, rest, "reasonjax bench layouts"))
    elif name == "features":
        _features(rest)
    else:
        raise unknown("benchmark", name, BENCHMARKS)


def _features(arguments: list[str]) -> None:
    from reasonjax import cli
    from reasonjax.bench.features import FeatureBench, bench_features

    bench = parse_flags(FeatureBench, arguments, "reasonjax bench features")
    columns = ("first", "command", "python", "floor_seconds", "over_floor")
    if not bench.json:
        titles = ("first, s", "command, s", "python, s", "floor, s", "over floor")
        print(f"{'feature':20}{'size':>5}{'GFLOP':>9}" + "".join(f"{one:>12}" for one in titles))
    for row in bench_features(bench, cli.main):
        line = f"{row['feature']:20}{row['size']:5}"
        if "error" in row:
            line += f"  {row['error']}"
        else:
            figures = (f"{row[name]:12.3g}" if row.get(name) else " " * 12 for name in columns)
            line += f"{row['flops'] / 1e9:9,.1f}" + "".join(figures)
        print(json.dumps(row) if bench.json else line, flush=True)


def _run_inference(arguments: list[str]) -> None:
    from reasonjax.bench.inference_workloads import InferenceBench

    settings = parse_flags(InferenceBench, arguments, "reasonjax bench inference")
    from reasonjax.bench.display import show_inference
    from reasonjax.bench.inference import bench_inference
    from reasonjax.sharding import hosts

    report = bench_inference(settings)
    if not hosts.is_writer():
        return
    if settings.json:
        print(json.dumps(report))
    else:
        show_inference(report)


def _layouts(flags: LayoutFlags) -> None:
    from reasonjax.bench.display import show_timings
    from reasonjax.bench.layouts import bench_layouts
    from reasonjax.sharding import hosts

    report = bench_layouts(flags)
    if not hosts.is_writer():
        return
    if flags.json:
        print(json.dumps(report))
    else:
        show_timings(report)
