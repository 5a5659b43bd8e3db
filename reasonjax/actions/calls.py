"""A call as text: a name and a `parameter: value` on each line, or a JSON function call."""

import json
import re
from typing import Literal, NamedTuple

from reasonjax.actions.action import ActionError, plain
from reasonjax.text.markers import ACTION, END_ACTION

type CallStyle = Literal["action", "json"]

_ARGUMENT = re.compile(r"(\w[\w -]{0,63}):(?!//)(.*)")


class Call(NamedTuple):
    name: str
    arguments: dict[str, str]


def write_call(call: Call, style: CallStyle = "action") -> str:
    if style == "json":
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        return f"{ACTION} {body}{END_ACTION}"
    lines = (f"{key}: {value}".replace("\n", "\n ") for key, value in call.arguments.items())
    return "\n".join([f"{ACTION} {call.name}", *lines, END_ACTION])


def read_call(segment: str) -> Call:
    """The call in which a model's text ends. Its parameters' names are made `plain`."""
    _, opened, body = segment.partition(END_ACTION)[0].rpartition(ACTION)
    if not opened or not body.strip():
        raise ActionError(f"a call starts with {ACTION} and the action's name.")
    name, pairs = _from_json(body) if body.lstrip().startswith("{") else _from_lines(body)
    arguments = {plain(key): value for key, value in pairs}
    if len(arguments) < len(pairs):
        raise ActionError("give each parameter once.")
    return Call(name, arguments)


def _from_lines(body: str) -> tuple[str, list[tuple[str, str]]]:
    """A line that is indented, or that names no parameter, goes on with the value before it."""
    name, *lines = body.strip().split("\n")
    pairs: list[tuple[str, str]] = []
    for line in lines:
        if match := _ARGUMENT.fullmatch(line):
            pairs.append((match[1], match[2]))
        elif pairs:
            pairs[-1] = pairs[-1][0], f"{pairs[-1][1]}\n{line.removeprefix(' ')}"
        elif line.strip():
            raise ActionError('after the name, write one "parameter: value" on each line.')
    return name.strip(), [(key, value.strip()) for key, value in pairs]


def _from_json(body: str) -> tuple[str, list[tuple[str, str]]]:
    try:
        call = json.loads(body)
        name, pairs = call["name"].strip(), call.get("arguments", {}).items()
        return name, [(k, v if isinstance(v, str) else json.dumps(v)) for k, v in pairs]
    except (ValueError, KeyError, AttributeError, RecursionError):
        raise ActionError(
            'a JSON call is {"name": NAME, "arguments": {PARAMETER: VALUE}}.'
        ) from None
