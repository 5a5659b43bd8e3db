"""From settings to a task: read the problems, hold some out, and keep the two sides apart."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from reasonjax import grading
from reasonjax.data.preferences import has_preferences
from reasonjax.data.problem import Problem
from reasonjax.data.records import Record, read_records, require_small
from reasonjax.data.solutions import holds_solutions
from reasonjax.data.sources import read_hugging_face, read_tfds
from reasonjax.errors import UserError, unknown
from reasonjax.tasks.acting import with_actions
from reasonjax.tasks.addition import addition
from reasonjax.tasks.chain import chain
from reasonjax.tasks.code_word import code_word
from reasonjax.tasks.columns import to_problem
from reasonjax.tasks.compare import compare
from reasonjax.tasks.countdown import countdown
from reasonjax.tasks.dialogues import format as dialogue_format
from reasonjax.tasks.dialogues.task import dialogue_task, dialogues
from reasonjax.tasks.digit_sum import digit_sum
from reasonjax.tasks.gym import gym_task
from reasonjax.tasks.labelled import labelled_problems
from reasonjax.tasks.least_n import least_n
from reasonjax.tasks.options import parse_options
from reasonjax.tasks.overlap import separate, set_aside
from reasonjax.tasks.settings import DataSettings
from reasonjax.tasks.task import Checker, Task, Verdict

BUILT_IN: dict[str, Callable[..., Task]] = {
    "addition": addition,
    "chain": chain,
    "code-word": code_word,
    "compare": compare,
    "countdown": countdown,
    "dialogues": dialogues,
    "digit-sum": digit_sum,
    "least-n": least_n,
}
MAX_HELD_OUT = 100_000  # the overlap search indexes every run of 13 words in them
_SOURCES = {"tfds": read_tfds, "hf": read_hugging_face}


def load_task(settings: DataSettings, *, hold_out: int = 500, labelled: bool = False) -> Task:
    """Problems to train on, and held-out ones that none of them overlaps.

    Held out are `eval_data`, or else the task's own or its source's test split, or else up to
    `hold_out` of the problems. With `labelled`, a file may hold solutions with labels.
    """
    task = _open(settings, labelled)
    if not task.held_out and hold_out > 0:
        train, held_out = set_aside(task.train, hold_out)
        notes = () if held_out else ("Nothing is held out: that takes five different questions.",)
        task = replace(task, train=train, held_out=held_out, notes=task.notes + notes)
    task = _keep_apart(task, settings)
    if not task.train:
        raise UserError(" ".join([f"{settings.data} leaves nothing to train on.", *task.notes]))
    return with_actions(task, settings)


def load_evaluation(settings: DataSettings) -> Task:
    """Problems to evaluate on in `held_out`, and any candidates for worked examples in `train`."""
    return with_actions(_keep_apart(_for_evaluation(_open(settings)), settings), settings)


def check_answers(problems: Sequence[Problem], responses: Sequence[str]) -> list[Verdict]:
    """The checker for files and data sets. A problem without an answer gives "no_reference"."""
    pairs = zip(problems, responses, strict=True)
    known = [(response, p.answer) for p, response in pairs if p.answer is not None]
    grades = iter(grading.grade([r for r, _ in known], [a for _, a in known]) if known else ())
    verdicts = (Verdict(grade.category, grade.answer) for grade in grades)
    return [Verdict("no_reference") if p.answer is None else next(verdicts) for p in problems]


def _open(settings: DataSettings, labelled: bool = False) -> Task:
    if is_generated(settings.data) and is_generated(settings.eval_data or settings.data):
        _refuse_columns(settings, f"is for files and data sets; {settings.data} has no columns.")
    task = _open_one(settings.data, settings, labelled)
    if settings.eval_data is None:
        return task
    other = _for_evaluation(_open_one(settings.eval_data, settings, labelled))
    if bool(task.episode) != bool(other.episode):
        raise UserError(
            "Dialogues go with dialogues. Give both --data and --eval-data, or neither."
        )
    return replace(
        task,
        held_out=other.held_out,
        check=task.check
        if task.check is other.check
        else route(task.check, other.check, other.held_out),
        max_tokens=max(task.max_tokens, other.max_tokens),
        controls=other.controls,
        notes=task.notes + other.notes,
    )


def _refuse_columns(settings: DataSettings, reason: str) -> None:
    for name, value in vars(settings).items():
        if name.endswith("_column") and value:
            raise UserError(f"--{name.replace('_', '-')} {reason}")


def _open_one(data: str, settings: DataSettings, labelled: bool) -> Task:
    kind, colon, rest = data.partition(":")
    if kind in BUILT_IN:
        parameters = inspect.signature(BUILT_IN[kind]).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        return BUILT_IN[kind](**parse_options(kind, rest, defaults))
    if kind == "reasoning-gym":
        return gym_task(rest)
    if colon and kind in _SOURCES:
        return _from_splits(data, _SOURCES[kind](rest), settings)
    if re.fullmatch(r"[\w-]*", kind) and not rest.startswith("/") and not Path(data).exists():
        raise unknown("task", kind, [*BUILT_IN, "tfds:NAME", "hf:NAME", "reasoning-gym:NAME"])
    if _holds_dialogues(data):
        problems = [
            dialogue_format.to_problem(one.fields, one.origin) for one in read_records(data)
        ]
        return dialogue_task(data, problems, [])
    if labelled and holds_solutions(data):
        _refuse_columns(settings, f"is not for files of solutions. Rename the column in {data}.")
        return Task(data, labelled_problems(data), [], check_answers)
    return _from_splits(data, {"train": read_records(data)}, settings)


def _holds_dialogues(file: str) -> bool:
    first = next(read_records(file), None) if file.lower().endswith(("json", "jsonl")) else None
    return first is not None and dialogue_format.is_dialogue(first.fields)


def _from_splits(name: str, splits: Mapping[str, Iterable[Record]], settings: DataSettings) -> Task:
    def read(split: str) -> list[Problem]:
        return [to_problem(record, settings) for record in splits.get(split, ())]

    train = read(next(iter(splits)) if len(splits) == 1 and "test" not in splits else "train")
    held_out = read("test")
    if all(problem.answer is None for problem in held_out) and len(splits) > 1:
        held_out = read("validation") or held_out  # some data sets keep the test answers secret
    if not train and not held_out:
        others = f" in a train or test split; it has {', '.join(splits)}" if len(splits) > 1 else ""
        raise UserError(f"{name} holds no problems{others}.")
    notes = []
    missing = [problem for problem in train + held_out if problem.answer is None]
    if missing and not has_preferences(missing[0].columns):
        notes.append(
            f"{len(missing):,} of {len(train + held_out):,} problems have no answer to check a "
            f"response against. The first is {missing[0].origin}. --answer-column names the column."
        )
    return Task(name, train, _shuffled(held_out), check_answers, notes=tuple(notes))


def is_generated(data: str) -> bool:
    return data.partition(":")[0] in (*BUILT_IN, "reasoning-gym")


def _for_evaluation(task: Task) -> Task:
    return task if task.held_out else replace(task, train=[], held_out=_shuffled(task.train))


def _shuffled(problems: Sequence[Problem]) -> list[Problem]:
    return Random(0).sample(problems, len(problems))


def _keep_apart(task: Task, settings: DataSettings) -> Task:
    generated = is_generated(settings.data)
    if not task.train or (generated and settings.eval_data is None):
        return task
    require_small("The held-out data", len(task.held_out), MAX_HELD_OUT, "problems")
    # A generator's problems are all alike by design.
    similar = settings.overlap == "similar" and not generated
    train, notes = separate(task.train, task.held_out, similar=similar)
    return replace(task, train=train, notes=(*task.notes, *notes))


def route(check: Checker, other: Checker, its_problems: Iterable[Problem]) -> Checker:
    """A checker that leaves some problems to `other`."""
    theirs = {problem.origin for problem in its_problems}

    def routed(problems: Sequence[Problem], responses: Sequence[str]) -> list[Verdict]:
        verdicts: dict[int, Verdict] = {}
        for checker, side in ((check, False), (other, True)):
            places = [i for i, p in enumerate(problems) if (p.origin in theirs) == side]
            found = checker([problems[i] for i in places], [responses[i] for i in places])
            verdicts.update(zip(places, found, strict=True))
        return [verdicts[i] for i in range(len(problems))]

    return routed
