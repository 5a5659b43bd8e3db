"""What a run shows in the terminal. Results go to standard output, and the rest to errors."""

import contextlib
import datetime
import shlex
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from reasonjax.evaluation.tables import results_table
from reasonjax.progress import LINE_INTERVAL_SECONDS, announce_long_compilations, get_console
from reasonjax.text.printable import printable

_SHOWN = ("loss", "reward", "kl", "length")


def say(message: str) -> None:
    get_console(stderr=True).print(message, soft_wrap=True)


@contextlib.contextmanager
def progress(
    first: int, steps: int
) -> Iterator[Callable[[int, dict[str, float], str | None], None]]:
    """A bar with the time left. The context gives a function to call after each step."""
    announce_long_compilations()
    console, printed = get_console(stderr=True), time.monotonic()
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
    seconds: list[float] = []
    warnings: Counter[str] = Counter()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=steps, completed=first)

        def advance(step: int, metrics: dict[str, float], warning: str | None) -> None:
            nonlocal printed
            seconds.append(metrics["step_seconds"])
            left = round(statistics.median(seconds[-50:]) * (steps - step))  # some steps compile
            shown = (f"{name} {metrics[name]:.3g}" for name in _SHOWN if name in metrics)
            text = f"ETA {datetime.timedelta(seconds=left)}  {'  '.join(shown)}"
            bar.update(task, completed=step, description=text)
            if bar.disable and (
                step == steps or time.monotonic() > printed + LINE_INTERVAL_SECONDS
            ):
                console.print(f"step {step}/{steps}  {text}")
                printed = time.monotonic()
            if warning:
                warnings[warning] += 1
                if (count := warnings[warning]) in (1, 10, 100, 1000):
                    again = f" ({count} times so far)" if count > 1 else ""
                    console.print(f"Step {step}: {warning}{again}", soft_wrap=True)

        yield advance


def show_ending(
    folder: str, role: str, results: dict[str, Any], examples: dict[str, dict[str, Any]]
) -> None:
    """The results, one problem as each model answered it, and what to try next."""
    console = get_console(stderr=False)
    if results:
        console.print(results_table(results))
    prompt = "QUESTION"
    for number, (name, record) in enumerate(examples.items()):
        prompt = printable(record["prompt"])
        if number == 0:
            console.print(f"\n{prompt}")
        console.print(f"\n{name} ({record['category']}):", style="bold")
        console.print(printable(record["completion"]))
    command = ["reasonjax", "score", "--model", folder, "SOLUTIONS.jsonl"]
    if role == "policy":
        question = prompt if len(prompt) < 80 else "QUESTION"
        command = ["reasonjax", "generate", "--model", folder, question]
    console.print(f"\nReport: {folder}/report.html\nNext:   {shlex.join(command)}", soft_wrap=True)
