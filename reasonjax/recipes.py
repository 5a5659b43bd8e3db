"""A recipe is a script whose `main` takes a dataclass of settings and returns `Trained`."""

import dataclasses
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reasonjax.config import from_table
from reasonjax.errors import UserError, unknown
from reasonjax.resources import load_script, shipped

if TYPE_CHECKING:
    from reasonjax.loop import Trained

DEFAULT_RECIPE = "quickstart"


@dataclass(frozen=True)
class Recipe:
    kind: type
    main: Callable[..., "Trained"]

    def settings(self, table: dict[str, Any]) -> Any:
        """The recipe's settings from a config's table, or from a run's config.toml."""
        table = table.get("settings", table)
        return from_table(self.kind, {key: item for key, item in table.items() if key != "recipe"})


def recipe_names() -> list[str]:
    return sorted(path.stem.replace("_", "-") for path in shipped("train").glob("*.py"))


def load_recipe(name: str) -> Recipe:
    """A script in train/ by its name, or any script by its path."""
    if not name.endswith(".py") and name not in recipe_names():
        raise unknown("recipe", name, recipe_names())
    path = Path(name) if name.endswith(".py") else shipped("train") / f"{name.replace('-', '_')}.py"
    main = getattr(load_script(path), "main", None)
    kind = typing.get_type_hints(main).get("settings") if callable(main) else None
    if main is None or not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise UserError(f"{path} needs `def main(settings: S)`, where S is a settings dataclass.")
    return Recipe(kind, main)
