"""`reasonjax scale budget | checkpoints`: accuracy against test-time or training compute."""

from dataclasses import dataclass

from reasonjax.cli.results import show_results
from reasonjax.cli.waiting import waiting
from reasonjax.config import parse_flags
from reasonjax.errors import unknown
from reasonjax.evaluation.settings import BudgetSettings, CheckpointSettings

SWEEPS = {
    "budget": "each search strategy at rising test-time cost",
    "checkpoints": "each checkpoint of a run",
}


@dataclass(frozen=True, kw_only=True)
class BudgetFlags(BudgetSettings):
    """Sweep the test-time budget, with every strategy held to the same FLOPs."""

    json: bool = False
    """Print the results as one JSON object, in the form of a run's summary.json."""


@dataclass(frozen=True, kw_only=True)
class CheckpointFlags(CheckpointSettings):
    """Evaluate each checkpoint of a run that was trained with --keep-checkpoints."""

    json: bool = False
    """Print the results as one JSON object, in the form of a run's summary.json."""


def main(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print("usage: reasonjax scale SWEEP [--help] ...\n")
        print("\n".join(f"  {name:13}{purpose}" for name, purpose in SWEEPS.items()))
        return
    if name not in SWEEPS:
        raise unknown("sweep", name, SWEEPS)
    kind: type[BudgetFlags | CheckpointFlags] = BudgetFlags if name == "budget" else CheckpointFlags
    flags = parse_flags(kind, rest, f"reasonjax scale {name}")

    from reasonjax.measure.scaling import sweep_budgets, sweep_checkpoints

    with waiting() as tell:
        if isinstance(flags, BudgetFlags):
            results = sweep_budgets(flags, tell)
        else:
            results = sweep_checkpoints(flags, tell)
    show_results(results, flags.json, flags.out)
