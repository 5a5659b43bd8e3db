"""An action: what the model is told about it, and what runs it."""

import inspect
import json
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from reasonjax.errors import UserError, unknown

_FIELDS = ("name", "description", "parameters", "exception")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}


class ActionError(Exception):
    """A failure whose message tells the model how to do better."""


@dataclass(frozen=True)
class Action:
    name: str
    description: str
    parameters: dict[str, str]  # each described in words
    exception: str = ""  # how it can fail
    run: Callable[[dict[str, str]], object] | None = None  # from arguments, keyed by `plain`
    # An instant action only computes, so every host runs it in line. One that waits on a person
    # has no time-out. Any other runs in a thread, on the writing host.
    pace: Literal["instant", "timed", "waits"] = "timed"

    def definition(self) -> str:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return json.dumps({k: v for k, v in fields.items() if v != ""}, ensure_ascii=False)


def plain(name: str) -> str:
    """Names match whatever their case, their spaces and a closing full stop."""
    return re.sub(r"[\s_-]+", "_", name.strip().removesuffix(".").strip()).casefold()


def from_definition(fields: dict[str, Any], origin: str) -> Action:
    """From JSON. It runs once a function of the same name is given."""
    fields = {key.strip().casefold(): value for key, value in fields.items() if value is not None}
    for key in fields.keys() - _FIELDS:
        raise UserError(f"{origin}: {unknown('field of an action', key, _FIELDS)}")
    name, description = fields.get("name"), fields.get("description")
    parameters, exception = fields.get("parameters") or {}, fields.get("exception", "")
    if not (isinstance(name, str) and plain(name) and isinstance(description, str)):
        raise UserError(f"{origin}: an action needs a name and a description, as text.")
    if not isinstance(parameters, dict) or not all(isinstance(v, str) for v in parameters.values()):
        raise UserError(f'{origin}: write the parameters as {{"NAME": "what it is, in words"}}.')
    if not isinstance(exception, str):
        exception = json.dumps(exception, ensure_ascii=False)
    return Action(name.strip().removesuffix("."), description, parameters, exception)


def from_function(function: Callable[..., object], **changes: Any) -> Action:
    """`get_weather(city: str)` becomes Get weather, described by its docstring.

    Parameters are str, int, float, bool or a Literal; `Annotated[int, "in days"]` adds words. What
    follows "Raises:" in the docstring says how it can fail.
    """
    name, hints = function.__name__, typing.get_type_hints(function, include_extras=True)
    signature = inspect.signature(function).parameters
    kinds = {key: _kind(name, key, hints.get(key)) for key in signature}
    optional = {key for key, one in signature.items() if one.default is not one.empty}
    description, _, exception = " ".join((function.__doc__ or "").split()).partition("Raises:")

    def run(arguments: dict[str, str]) -> object:
        known = {plain(key): key for key in kinds}
        if extra := sorted(arguments.keys() - known.keys()):
            raise ActionError(f"{extra[0]} is not a parameter. They are: {', '.join(kinds)}.")
        given = {known[key]: text for key, text in arguments.items()}
        if missing := [key for key in kinds if key not in given and key not in optional]:
            raise ActionError(f"the parameter {missing[0]} is missing.")
        return function(**{key: _read(key, text, *kinds[key]) for key, text in given.items()})

    words = {key: kind[0] + ", optional" * (key in optional) for key, kind in kinds.items()}
    fields = {"name": name.replace("_", " ").capitalize(), "description": description.strip()}
    fields |= {"exception": exception.strip()} | changes
    return Action(parameters=words, run=run, **fields)  # type: ignore[arg-type]


def _kind(function: str, name: str, hint: Any) -> tuple[str, Callable[[str], object]]:
    """A parameter in words, and its reader."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        words, read = _kind(function, name, options[0])
        return str(options[1]) if options[0] is str else f"{words}: {options[1]}", read
    if len(options) == 2 and type(None) in options:
        return _kind(function, name, next(one for one in options if one is not type(None)))
    if origin is Literal:
        choices = {str(choice).casefold(): choice for choice in options}
        return f"one of {', '.join(map(str, options))}", lambda text: choices[text.casefold()]
    kinds: dict[type, tuple[str, Callable[[str], object]]] = {
        str: ("text", str),
        int: ("a whole number", int),
        float: ("a number", float),
        bool: ("true or false", lambda text: _TRUTH[text.casefold()]),
    }
    if hint not in kinds:
        raise UserError(
            f"The action {function} needs a type for {name}: str, int, float, bool or a Literal. "
            "If it is no action, start its name with an underscore."
        )
    return kinds[hint]


def _read(name: str, text: str, words: str, read: Callable[[str], object]) -> object:
    try:
        return read(text)
    except (KeyError, ValueError):
        raise ActionError(f"{name} must be {words}.") from None
