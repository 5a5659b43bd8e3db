"""How a command that measures ends."""

from rich.console import Console

from reasonjax.evaluation.tables import results_table
from reasonjax.run_folder import summary


def show_results(results: summary.Results, as_json: bool, out: str | None) -> None:
    from reasonjax.sharding import hosts

    if not hosts.is_writer():
        return
    if as_json:
        print(summary.dumps(results))
        return
    Console().print(results_table(results))
    if out:
        print(f"\nReport: {out}/report.html")
