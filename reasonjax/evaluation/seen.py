"""Keep what a run trained on out of its evaluation.

A run lists digests of its training problems in trained-on.txt, so the check needs none of its data.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.run_folder import manifest
from reasonjax.run_folder.files import write_whole
from reasonjax.tasks.load import is_generated
from reasonjax.tasks.overlap import fingerprint
from reasonjax.tasks.task import Task

FILE = "trained-on.txt"


def record_seen(folder: epath.Path, problems: Iterable[Problem]) -> None:
    keys = {key for problem in problems for key in _identities(problem)}
    write_whole(folder / FILE, "".join(f"{key}\n" for key in sorted(keys)))


def without_seen(task: Task, models: Sequence[str]) -> Task:
    """Hold out only what none of `models` trained on, nor the runs that they started from."""
    for folder in _lineage(models):
        if not (folder / FILE).exists():
            raise UserError(
                f"Cannot tell which problems {folder} trained on: it lacks {FILE}. Restore that "
                "or, if the model has seen none of the evaluated problems, pass --seen keep."
            )
        task = _without(task, set((folder / FILE).read_text().split()), folder)
    return task


def _lineage(models: Sequence[str]) -> Iterator[epath.Path]:
    folders, visited = list(map(epath.Path, models)), set()
    for folder in folders:
        config = manifest.read(folder)
        if config is None or config["recipe"] in ("eval", "scale") or folder in visited:
            continue
        visited.add(folder)
        yield folder
        folders += sorted(folder.glob("stages/*"))  # which may have had data of their own
        start = epath.Path(config["settings"]["model"])
        # The path may be relative to another working folder, or the runs may have moved together.
        folders.append(start if manifest.read(start) else folder.parent / start.name)


def _without(task: Task, keys: set[str], folder: epath.Path) -> Task:
    seen: list[Problem] = []
    unseen: list[Problem] = []
    for problem in task.held_out:
        (unseen if keys.isdisjoint(_identities(problem)) else seen).append(problem)
    if not seen:
        return task
    if not unseen:
        raise UserError(
            f"{folder} trained on all {len(seen):,} of these problems. Give other problems, "
            "or pass --seen keep to measure it on its training data."
        )
    note = (
        f"Leaving out {len(seen):,} of {len(task.held_out):,} problems, because {folder} "
        f"trained on them; one is {seen[0].origin}. --seen keep evaluates them too."
    )
    # They can still be worked examples.
    train = task.train or seen
    return dataclasses.replace(task, train=train, held_out=unseen, notes=(*task.notes, note))


def _identities(problem: Problem) -> list[str]:
    """The question, and a file's record, which is the same under another prompt template."""
    if not problem.columns or is_generated(problem.origin.partition(",")[0]):
        return [fingerprint(problem).hex()]
    record = json.dumps(problem.columns, sort_keys=True).encode()
    return [fingerprint(problem).hex(), hashlib.blake2b(record, digest_size=12).hexdigest()]
