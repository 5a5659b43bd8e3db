"""The options after a task's name, as in `addition:digits=1-5,size=1000`."""

import re
from collections.abc import Mapping
from typing import Any

from reasonjax.errors import UserError, unknown


def parse_options(task: str, text: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The options in `text`, each with the type of its default."""
    options = {}
    for item in filter(None, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        name = key.replace("-", "_")
        if name not in defaults:
            raise unknown(f"{task} option", key, defaults)
        kind = type(defaults[name])
        if kind not in _KINDS:
            raise UserError(f"{task}'s option {key} cannot be set here.")
        parse, description = _KINDS[kind]
        try:
            options[name] = parse(value)
        except (ValueError, KeyError):
            raise UserError(f"{task}'s {key} is {value!r}; it must be {description}.") from None
    return options


def require_within(name: str, value: int | range, lowest: int, highest: int) -> None:
    """Refuse a number, or a range, that goes past the bounds."""
    ends = (value[0], value[-1]) if isinstance(value, range) else (value,)
    if not all(lowest <= end <= highest for end in ends):
        raise UserError(f"The option {name} must be from {lowest:,} to {highest:,}.")


def _range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or not (values := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(text)
    return values


_KINDS: dict[type, tuple[Any, str]] = {
    int: (int, "a whole number"),
    float: (float, "a number"),
    str: (str, "text"),
    bool: (lambda text: {"true": True, "false": False}[text.lower()], "true or false"),
    range: (_range, "a whole number, or a rising range such as 1-5"),
}
