"""Results as a table for the terminal."""

from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from reasonjax.run_folder.summary import parts, value_texts


def results_table(results: dict[str, dict[str, Any]]) -> Table:
    """A row for each result, with its strata and its other measures indented below it."""
    figure = "right" if all("accuracy" in result for result in results.values()) else "value"
    table = Table(
        Column("result", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in (figure, "95% interval", "n")),
        Column("tokens", justify="right", no_wrap=True),
        Column("failures", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for name, result in results.items():
        tokens = f"{result['tokens']:,}" if "tokens" in result else ""
        counts = result.get("categories", {})
        failures = (_text(f"{n} {kind}") for kind, n in counts.items() if kind != "correct")
        table.add_row(
            _text(name), *_estimate(result), tokens, Text("\n").join(failures), style="bold"
        )
        for label, value in _details(result):
            table.add_row(_text(f"  {label}"), *_estimate(value))
        for note in _notes(result):
            table.add_row(f"  {note}")
    return table


def _notes(result: dict[str, Any]) -> list[str]:
    notes = [f"{result['flops'] / result['n']:.3g} FLOPs a problem"] if "flops" in result else []
    if fit := result.get("fit"):
        notes.append(f"error ~ FLOPs^{-fit['exponent']:.2f}")
    return notes + ([f"by {result['strategy']}"] if result.get("strategy") else [])


def _details(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    strata = result.get("strata", {})
    details = [*(strata.items() if len(strata) > 1 else ()), *parts(result).items()]
    for k, value in result.get("pass_at", {}).items():
        meaning = {"1": " (one sample)", str(result["samples"]): " (any right)"}.get(k, "")
        details.append((f"pass@{k}{meaning}", value))
    return details


def _estimate(value: dict[str, Any]) -> list[str]:
    if "accuracy" not in value:
        return [*value_texts(value), f"{value['n']:,}"]
    interval = f"{100 * value['low']:.1f} to {100 * value['high']:.1f}"
    return [f"{value['accuracy']:.1%}", interval, f"{value['n']:,}"]


def _text(text: str) -> Text:
    """Strata come from the user's data, which must act as neither markup nor escape codes."""
    return Text("".join(character if character.isprintable() else " " for character in text))
