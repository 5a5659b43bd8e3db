"""Settings are frozen dataclasses, filled from defaults, then one TOML file, then flags."""

import argparse
import dataclasses
import tomllib
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from reasonjax.errors import UserError, unknown
from reasonjax.resources import shipped


def parse_flags[T](kind: type[T], arguments: Sequence[str], prog: str, default: Any = None) -> T:
    """Fill the dataclass `kind` from command-line arguments."""
    import tyro  # a tenth of a second that Python callers need not pay

    markers = (tyro.conf.UseAppendAction,)
    start = {} if default is None else {"default": default}
    settings: Any = tyro.cli(kind, args=arguments, prog=prog, config=markers, **start)
    # tyro adds repeated flags to a default list, and here they replace it.
    defaults = {name: getattr(default or kind, name, None) for name in vars(settings)}
    lists = {name: old for name, old in defaults.items() if isinstance(old, tuple)}
    given = {name: getattr(settings, name)[len(old) :] or old for name, old in lists.items()}
    return dataclasses.replace(settings, **given)


def take_config(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The table that --config names, if any, and the other arguments."""
    parser = argparse.ArgumentParser("reasonjax", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    chosen, others = parser.parse_known_args(arguments)
    return read_config(chosen.config) if chosen.config else {}, others


def read_config(name: str) -> dict[str, Any]:
    """The table in a TOML file, given by its path or by its name in configs/."""
    path = Path(name)
    if path.suffix != ".toml":
        named = {file.stem: file for file in shipped("configs").glob("*.toml")}
        del named["layouts"]
        if name not in named:
            raise unknown("config", name, named)
        path = named[name]
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error


def from_table[T](kind: type[T], table: dict[str, Any]) -> T:
    """Build the dataclass `kind` from a TOML table, checking each name and type."""
    hints = typing.get_type_hints(kind)
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in hints:
            raise unknown("setting", key, hints)
        values[name] = _convert(name, value, hints[name])
    return kind(**values)


def _convert(name: str, value: Any, hint: Any) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # TOML has no null, so only `X | None`'s X
        return _convert(name, value, options[0])
    if origin is Literal:
        if value not in options:
            raise UserError(f"{name} is {value!r}; it must be one of {', '.join(options)}.")
        return value
    if origin is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_convert(name, item, options[0]) for item in items)
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        return from_table(typing.cast(type, hint), value)
    if type(value) is hint or (hint is float and type(value) is int):
        return hint(value)
    raise UserError(f"{name} is {value!r}; it must be of type {hint.__name__}.")


def to_table(settings: Any) -> dict[str, Any]:
    """The inverse of `from_table`. Settings that are None are left out."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        kept = ((name, value) for name, value in pairs if value is not None)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in kept}

    return dataclasses.asdict(settings, dict_factory=table)


def require_at_least(settings: Any, **lowest: float) -> None:
    """Refuse any of the named settings that is below its bound, or is not a finite number."""
    for name, bound in lowest.items():
        value = getattr(settings, name)
        if value is not None and not bound <= value < float("inf"):
            raise UserError(f"--{name.replace('_', '-')} is {value}; it must be at least {bound}.")


def narrowed[T](settings: Any, kind: type[T], **changes: Any) -> T:
    """Settings of another `kind`, for one stage of a recipe: the shared fields, then `changes`."""
    shared = {
        name: value for name, value in vars(settings).items() if name in typing.get_type_hints(kind)
    }
    return kind(**shared | changes)


def require_seed(seed: int) -> None:
    """JAX would silently keep only the low bits of a larger one."""
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed is {seed}; it must be from 0 to {2**32 - 1}.")
