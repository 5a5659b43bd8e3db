"""Optional copies of a run's metrics in TensorBoard and Weights & Biases."""

import contextlib
import importlib
import math
import os
import pprint
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal

from etils import epath

from reasonjax.errors import UserError, unknown

type Log = Callable[[int, dict[str, Any]], None]


@contextlib.contextmanager
def open_trackers(
    names: Sequence[Literal["tensorboard", "wandb"]],
    folder: epath.PathLike,
    settings: dict[str, Any],
) -> Iterator[Log]:
    """Give `log(step, metrics)`, which sends the finite numbers to each named tracker.

    With no names, nothing is imported, written or sent. Opening the same run folder again
    continues the same tracker run, and steps may then repeat.
    """
    trackers = {"tensorboard": _tensorboard, "wandb": _wandb}
    for name in names:
        if name not in trackers:
            raise unknown("tracker", name, trackers)
    with contextlib.ExitStack() as stack:
        opened = (trackers[name](epath.Path(folder), settings) for name in dict.fromkeys(names))
        logs = [stack.enter_context(tracker) for tracker in opened]

        def log(step: int, metrics: dict[str, Any]) -> None:
            numbers = {
                name: value
                for name, value in metrics.items()
                if name != "step" and isinstance(value, int | float) and math.isfinite(value)
            }
            for send in logs:
                send(step, numbers)

        yield log


@contextlib.contextmanager
def _tensorboard(folder: epath.Path, settings: dict[str, Any]) -> Iterator[Log]:
    tensorboardx = _import_extra("tensorboardX", extra="tensorboard")
    writer = None

    def log(step: int, numbers: dict[str, Any]) -> None:
        nonlocal writer
        if writer is None:  # only now is it known which steps of an earlier attempt to hide
            # Without the suffix, two attempts in one second would share a file name.
            writer = tensorboardx.SummaryWriter(
                str(folder / "tensorboard"), purge_step=step, filename_suffix=f".{time.time_ns()}"
            )
            # TensorBoard reads Markdown, in which indented lines stay text.
            writer.add_text("settings", textwrap.indent(pprint.pformat(settings), "    "), step)
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    try:
        yield log
    finally:
        if writer is not None:
            writer.close()


@contextlib.contextmanager
def _wandb(folder: epath.Path, settings: dict[str, Any]) -> Iterator[Log]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    wandb = _import_extra("wandb", extra="wandb")
    id_file = folder / "wandb-id.txt"
    if not id_file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        id_file.write_text(uuid.uuid4().hex)
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "reasonjax"),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=id_file.read_text().strip(),
            resume="allow",
            config=settings,
            allow_val_change=True,  # a resumed run may have more steps, or another layout
            dir=None if "://" in str(folder) else str(folder),  # it cannot write to a bucket
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases did not start: {error}\n"
            "Run `wandb login`, or set WANDB_MODE=offline to keep its files on this machine."
        ) from error
    # W&B drops a step of its own that it has seen, so ours travels as a metric.
    run.define_metric("*", step_metric="step")
    exit_code = 1
    try:
        yield lambda step, numbers: run.log({"step": step, **numbers})
        exit_code = 0
    finally:
        run.finish(exit_code)


def _import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"The {extra} tracker needs {module} ({error}).\n"
            f"Install the extra: pip install 'reasonjax[{extra}]'"
        ) from error
