"""Draws the README's plot from a `reasoner` run and a `scaling` run."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from etils import epath

from reasonjax.report.curves import read_curve

SHOWN = ("majority", "best-of-n", "weighted", "beam", "mcts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "reasoner", "scaling", "out":
        parser.add_argument(name, type=Path)
    flags = parser.parse_args()
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")

    results = json.loads((flags.reasoner / "summary.json").read_text())["results"]
    stages = {
        name.removeprefix("after ").replace("before", "base"): one
        for name, one in results.items()
        if "training_flops" in one and name != "after"
    }
    ys, lows, highs = ([one[key] for one in stages.values()] for key in ("accuracy", "low", "high"))
    left.plot(list(stages), ys, marker="o")
    left.fill_between(list(stages), lows, highs, alpha=0.2)
    left.set(title="Training: three-digit sums", ylabel="held-out accuracy", xlabel="after stage")

    curve = read_curve(epath.Path(flags.scaling / "curves/test-time-flops.json"))
    for label, points in curve.lines.items():
        if (name := label.partition(",")[0]) in SHOWN:
            xs = [point.x for point in points]
            right.plot(xs, [point.y for point in points], marker="o", label=name)
            right.fill_between(xs, [p.low for p in points], [p.high for p in points], alpha=0.15)
    right.set(title="Search: chains of sums", xlabel=curve.x_label, xscale="log")
    right.legend(frameon=False, ncols=2, loc="lower right")
    figure.savefig(flags.out, dpi=110)


if __name__ == "__main__":
    main()
