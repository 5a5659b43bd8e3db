"""Time every recipe and command, on a small input and on one ten times as large.

`command` is a new process, from start to exit. `python` is the same work called again in this one,
with its programs compiled. The floor is its arithmetic at the best rate of a matrix product here.
"""

import contextlib
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from reasonjax.bench.devices import measure_matmul_rate
from reasonjax.bench.feature_list import FEATURES
from reasonjax.errors import UserError, unknown
from reasonjax.model import default_compute, read_spec
from reasonjax.nn.work import EVENT
from reasonjax.tasks.load import load_task
from reasonjax.tasks.settings import DataSettings

type Main = Callable[[list[str]], None]  # the command line's

SIZES = (1, 10)


@dataclass(frozen=True, kw_only=True)
class FeatureBench:
    """Time every recipe and command, beside the arithmetic that it needs."""

    model: str | None = None
    """One that solves some of --data and fails some. By default, a tiny one is trained first."""
    data: str = "chain:terms=4,size=2000"
    """Problems with worked solutions."""
    max_tokens: int | None = None
    """The limit on a response. By default, the task's."""
    only: tuple[str, ...] = ()
    """A feature to time, such as 'train grpo' or 'eval beam'; repeat the flag for more."""
    command: bool = True
    """Also time each as a process of its own."""
    json: bool = False
    """Print a JSON object for each row, in place of the table."""

    def __post_init__(self) -> None:
        for name in set(self.only) - FEATURES.keys():
            raise unknown("feature", name, FEATURES)


def bench_features(bench: FeatureBench, main: Main) -> Iterator[dict[str, Any]]:
    """A row for each feature and size. One that fails has an `error`."""
    names = bench.only or FEATURES
    rate = measure_matmul_rate(default_compute(read_spec(bench.model or "tiny")))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        fields = _prepare(bench, folder, main, " ".join(FEATURES[name] for name in names))
        for name in names:
            for size in SIZES if re.search(r"N\}|solutions|runs", FEATURES[name]) else SIZES[:1]:
                arguments = _filled(FEATURES[name], fields, size)
                row: dict[str, Any] = {"feature": name, "size": size}
                try:
                    row |= _timed(arguments, folder / "out", main, bench.command)
                except UserError as error:
                    yield row | {"error": str(error)}
                    continue
                floor = row["flops"] / rate
                yield row | {"floor_seconds": floor, "over_floor": floor and row["python"] / floor}


def _prepare(bench: FeatureBench, folder: Path, main: Main, needed: str) -> dict[str, str]:
    limit = f"--max-tokens {bench.max_tokens}" if bench.max_tokens else ""
    paths = {"policy": bench.model or folder / "policy", "prm": folder / "prm", "data": bench.data}
    paths |= {"writer": bench.model or "tiny-chat", "out": folder / "out/new", "folder": folder}
    fields = {name: shlex.quote(str(path)) for name, path in paths.items()} | {"limit": limit}
    if not bench.model and re.search("{policy}|{prm}|{runs}", needed):
        command = "train sft --data {data} --steps 3000 --until-accuracy 0.5 --eval-size 0"
        _call(main, _filled(f"{command} --out {{policy}}", fields, 1))
    if re.search("{prm}|{runs}", needed):
        _call(main, _filled(FEATURES["train prm"], fields | {"out": fields["prm"]}, 1))
    problems = load_task(DataSettings(data=bench.data), hold_out=0).train
    for size in SIZES:
        records = [
            {"question": one.question, "response": one.solution or one.answer, "answer": one.answer}
            for one in problems[: 200 * size]
        ]
        (folder / f"{size}.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in records))
    return fields


def _filled(template: str, fields: dict[str, str], size: int) -> list[str]:
    sized = re.sub(r"\{(\d*)N\}", lambda times: str(int(times[1] or 1) * size), template)
    inputs = {"solutions": f"{fields['folder']}/{size}.jsonl", "runs": f"{fields['prm']} " * size}
    return shlex.split(sized.format(**fields, **inputs))


def _timed(arguments: list[str], out: Path, main: Main, as_command: bool) -> dict[str, float]:
    """The first call fills the cache of compiled programs, which a user's second run also finds."""
    command, flops = [sys.executable, "-m", "reasonjax", *arguments], []

    def listen(event: str, value: float, **_: str | int) -> None:
        flops.append(value * (event == EVENT))

    def afresh(action: Callable[[], object]) -> float:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        return _seconds(action)

    jax.monitoring.register_scalar_listener(listen)
    try:
        row = {"first": afresh(lambda: _call(main, arguments))}
    finally:
        jax.monitoring.unregister_scalar_listener(listen)
    row |= {"python": afresh(lambda: _call(main, arguments)), "flops": sum(flops)}
    if as_command:
        row["command"] = afresh(
            lambda: subprocess.run(command, input=b"", capture_output=True, check=True)
        )
    return row


def _call(main: Main, arguments: list[str]) -> None:
    heard = io.StringIO()
    with (
        contextlib.redirect_stdout(heard),
        contextlib.redirect_stderr(heard),
        mock.patch("sys.stdin", io.StringIO()),
    ):
        try:
            main(list(arguments))
        except SystemExit as end:
            if end.code:
                raise UserError(heard.getvalue().rpartition("error: ")[2].strip()) from None


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
