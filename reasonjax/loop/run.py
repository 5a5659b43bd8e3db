"""A run's folder while it trains: claimed, checked, cut back to its checkpoint, and written."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from reasonjax.checkpoint import Checkpoints, latest_step
from reasonjax.config import to_table
from reasonjax.errors import UserError
from reasonjax.evaluation.seen import record_seen
from reasonjax.loop import display
from reasonjax.loop.settings import RunSettings
from reasonjax.model import Model, describe_model
from reasonjax.report.curves import Curve, write_curve
from reasonjax.report.page import write_report
from reasonjax.report.trackers import open_trackers
from reasonjax.run_folder import manifest, summary
from reasonjax.run_folder.files import Record, open_log
from reasonjax.run_folder.kept import read_records, write_records
from reasonjax.run_folder.lock import lock
from reasonjax.sharding import hosts
from reasonjax.tasks.task import Task


class Run:
    """Every host has one and makes the same calls; only the writing host touches the logs."""

    checkpoints: Checkpoints

    def __init__(
        self,
        recipe: str,
        settings: RunSettings,
        task: Task | None,
        digest: str,
        stack: contextlib.ExitStack,
    ) -> None:
        self.recipe, self.settings, self.folder = recipe, settings, epath.Path(settings.out or "")
        self._identity = recipe, to_table(settings), (task.digest() if task else "") + digest
        self._problems = task.train if task else ()
        self._stack, self._claimed = stack, False
        self._write(lambda: manifest.check(self.folder, *self._identity))

    def claim(self) -> None:
        """Make and lock the folder. This is put off, so that a mistyped model leaves none."""
        if self._claimed:
            return
        self._write(self._open)
        hosts.together(self._require_shared)
        self.checkpoints = Checkpoints(self.folder / "checkpoints", self.settings.keep_checkpoints)
        self._stack.callback(self.checkpoints.close)
        self._claimed = True

    def begin(self, model: Model) -> None:
        self.claim()
        if self.checkpoints.step is None:
            self._write(lambda: describe_model(model, self.folder))

    def _require_shared(self) -> None:
        if not (self.folder / manifest.FILE).exists():
            raise UserError(f"Not every host can see {self.folder}. Give --out shared storage.")

    def _open(self) -> None:
        folder, enter = self.folder, self._stack.enter_context
        folder.mkdir(parents=True, exist_ok=True)
        enter(lock(folder))
        manifest.check(folder, *self._identity)  # again, now that no other run can change it
        earlier, saved = manifest.read(folder), latest_step(folder / "checkpoints")
        if saved is None and (folder / summary.FILE).exists():
            raise UserError(f"{folder} holds a finished run's logs. Give --out a new folder.")
        if earlier and earlier["settings"]["steps"] < self.settings.steps:
            (folder / summary.FILE).unlink(missing_ok=True)  # it is no longer the run's end
        manifest.write(folder, *self._identity)
        record_seen(folder, self._problems)
        self._track = enter(open_trackers(self.settings.tracker, folder, self._identity[1]))
        finished = (folder / summary.FILE).exists()

        def happened(record: Record) -> bool:
            is_final = record.get("source", "").startswith("after")
            return finished or (saved is not None and record["step"] <= saved and not is_final)

        self._metrics = enter(open_log(folder / "metrics.jsonl", happened))
        self._samples = enter(open_log(folder / "samples.jsonl", happened))

    def log(self, step: int, source: str, samples: list[Record], metrics: Record | None) -> None:
        def append() -> None:
            self._samples.append({"step": step, "source": source} | sample for sample in samples)
            if metrics:
                self._metrics.append([{"step": step} | metrics])
                self._track(step, metrics)

        self._write(append)

    def metrics(self) -> list[Record]:
        """A line for each step so far, those before a resume included."""
        return self._write(lambda: self._metrics.read())

    def keep(self, name: str, produce: Callable[[], Iterable[Record]]) -> list[Record]:
        """The records in data/NAME.jsonl. They are produced once, so a resume finds the same."""
        self.claim()
        path = self.folder / f"data/{name}.jsonl"
        if not self._write(path.exists):
            records = list(produce())
            self._write(lambda: write_records(path, records))
        return self._write(lambda: read_records(path))

    def plot(self, name: str, curve: Curve) -> None:
        """Add a chart to the report, or replace the one of that name."""
        self.claim()
        self._write(lambda: write_curve(self.folder, name, curve))

    def warn(self, name: str, message: str) -> None:
        """Say that the run's results should not be taken at face value, here and in the report."""
        display.say(f"Warning: {message}")
        self.keep(f"warning-{name}", lambda: [{"warning": message}])

    def save(self, step: int, trees: dict[str, Any], notes: Record) -> None:
        self._write(self._sync)  # first, so that a checkpoint never runs ahead of the logs
        self.checkpoints.save(step, trees, notes)

    def results(self) -> dict[str, Record] | None:
        """The results, if the run has already finished."""
        return self._write(lambda: summary.read(self.folder))

    def finish(self, results: dict[str, Record]) -> None:
        def summarise() -> None:
            self._sync()
            summary.write(self.folder, results)

        self.checkpoints.wait()  # a summary promises that the last checkpoint is whole
        self._write(summarise)

    def report(self) -> None:
        def draw() -> None:
            self._sync()
            write_report([self.folder], self.folder / "report.html")

        self._write(draw)

    def _sync(self) -> None:
        self._metrics.sync()
        self._samples.sync()

    def _write[T](self, action: Callable[[], T]) -> T:
        def explained() -> T:
            try:
                return action()
            except OSError as error:
                raise UserError(f"Cannot write to {self.folder}: {error}") from error

        return hosts.on_writer(explained)


@contextlib.contextmanager
def open_run(
    recipe: str, settings: RunSettings, task: Task | None, digest: str = ""
) -> Iterator[Run]:
    """A new run, or the same one again. A folder that holds another is refused at once.

    `digest` stands for any training data other than `task`'s problems, such as text or labels.
    """
    hosts.start()
    settings = dataclasses.replace(settings, out=settings.out or default_folder(recipe, settings))
    with contextlib.ExitStack() as stack:
        yield Run(recipe, settings, task, digest, stack)


def default_folder(recipe: str, settings: RunSettings) -> str:
    """The same command finds its run again, and a different one starts another."""
    fixed = {name: value for name, value in to_table(settings).items() if name not in manifest.FREE}
    digest = hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()
    return f"runs/{recipe}-{digest[:8]}"
