"""Recipes as the stages of one run. Each is a run of its own, in stages/, and resumes by itself."""

import dataclasses
import shlex
import typing
from typing import Any

from reasonjax.config import parse_flags
from reasonjax.errors import UserError
from reasonjax.loop import Run, RunSettings, Trained
from reasonjax.model import Model
from reasonjax.recipes import load_recipe
from reasonjax.report.runs import read_run
from reasonjax.run_folder import manifest
from reasonjax.run_folder.summary import Results
from reasonjax.sharding import hosts
from reasonjax.tasks.settings import DataSettings

_LENGTHS = ("steps", "sft_steps", "verifier_steps", "first_verifier_steps")
_PROBLEMS = ("problems", "problems_per_round", "round_problems")
_PROBLEMS_A_STEP = 16


def stage_settings(
    recipe: str, defaults: str, shared: dict[str, Any], flags: str, most: int
) -> Any:
    """The recipe's own settings, then `defaults`, `shared` and `flags`, held to `most` steps."""
    kind = load_recipe(recipe).kind

    def parsed(text: str, start: Any) -> Any:
        try:
            return parse_flags(kind, shlex.split(text), f"reasonjax train {recipe}", start)
        except ValueError as error:
            raise UserError(f"In the flags of {recipe}: {error}") from error

    settings, names = parsed(defaults, kind()), typing.get_type_hints(kind)
    settings = dataclasses.replace(settings, **{k: v for k, v in shared.items() if k in names})
    settings = parsed(flags, settings)
    limits = dict.fromkeys(_LENGTHS, most) | dict.fromkeys(_PROBLEMS, _PROBLEMS_A_STEP * most)
    over = {name: top for name, top in limits.items() if (getattr(settings, name, 0) or 0) > top}
    return dataclasses.replace(settings, **over)


def shared_settings(settings: RunSettings, *, with_data: bool) -> dict[str, Any]:
    """What the user set for the whole run, and so for each stage."""
    own = {"model", "out", "steps", *(() if with_data else vars(DataSettings()))}
    shared = {
        name for name, value in vars(RunSettings()).items() if getattr(settings, name) != value
    }
    shared |= {"data", "eval_size"}
    return {name: getattr(settings, name) for name in shared - own}


def claim(run: Run) -> None:
    """Other runs can be extended by more --steps. Here finished stages would stay as they are."""
    earlier = hosts.on_writer(
        lambda: (manifest.read(run.folder) or {}).get("settings", {}).get("steps")
    )
    if earlier not in (None, run.settings.steps):
        raise UserError(f"{run.folder} has --steps {earlier}. Repeat that, or give a new --out.")
    run.claim()


def conclude(run: Run, model: Model, stages: list[str], results: Results) -> Trained:
    """Make the run's folder a model, and its log that of the stages, one after another."""
    run.begin(model)
    if run.checkpoints.step is None:
        steps = 0
        for number, name in enumerate(stages, 1):
            columns = read_run(run.folder / "stages" / name, name, with_samples=False).metrics
            for values in zip(*columns.values(), strict=True):
                line = {
                    key: float(one) for key, one in zip(columns, values, strict=True) if one == one
                }
                run.log(steps := steps + 1, "train", [], line | {"step": steps, "stage": number})
        run.save(steps, {"weights": model.params.weights}, {})
    run.finish(results)
    run.report()
    return Trained(model, str(run.folder), results, {})
