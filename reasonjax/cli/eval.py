"""`reasonjax eval --model M --data D`."""

from dataclasses import dataclass

from reasonjax.cli.results import show_results
from reasonjax.cli.waiting import waiting
from reasonjax.config import parse_flags
from reasonjax.evaluation.settings import EvalSettings


@dataclass(frozen=True, kw_only=True)
class EvalFlags(EvalSettings):
    """Measure a model's accuracy, with 95% intervals."""

    json: bool = False
    """Print the results as one JSON object, in the form of a run's summary.json."""


def main(arguments: list[str]) -> None:
    flags = parse_flags(EvalFlags, arguments, "reasonjax eval")
    from reasonjax.measure.policy import run_evaluation

    with waiting() as tell:
        results = run_evaluation(flags, tell)
    show_results(results, flags.json, flags.out)
