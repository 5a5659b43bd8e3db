"""`reasonjax report`: one page that compares runs."""

import dataclasses
from typing import Annotated

import tyro

from reasonjax.config import parse_flags


@dataclasses.dataclass(frozen=True)
class Report:
    """Write one self-contained page that shows a run, or compares several."""

    runs: Annotated[
        tuple[str, ...],
        tyro.conf.Positional,
        tyro.conf.arg(metavar="RUN ...", help_behavior_hint="(required)"),
    ]
    """Run folders, finished or not, local or gs://."""
    out: Annotated[str, tyro.conf.arg(metavar="FILE")] = "report.html"
    """The page to write. It replaces an earlier report, and no other file."""


def main(arguments: list[str]) -> None:
    flags = parse_flags(Report, arguments, prog="reasonjax report")
    from reasonjax.report.page import write_report

    write_report(flags.runs, flags.out)
    print(f"Wrote {flags.out}")
