"""Chat templates. They arrive with a downloaded model, so they run in Jinja's sandbox."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from reasonjax.errors import UserError

type Messages = list[dict[str, str]]

# transformers' own tag for marking replies. It renders as its contents, like `if true`.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class ChatTemplate:
    """Renders a conversation to the text that transformers gives for the same source."""

    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        """`tokens` holds the variables that templates read, such as `bos_token`."""
        import jinja2.sandbox

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= tokens | {"raise_exception": _refuse, "strftime_now": _now}
        plain = _GENERATION_TAG.sub(
            lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source
        )
        try:
            self._template = environment.from_string(plain)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"Line {error.lineno} of the chat template: {error}") from error

    def render(self, messages: Messages, *, open_reply: bool = True) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=open_reply, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and may fail in any way
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"The model's chat template refuses this conversation ({roles}): {error}"
            ) from error

    def around_reply(self) -> tuple[str, str, str]:
        """A prompt, the white space between it and a reply, and the text after that reply."""
        question = [{"role": "user", "content": "?"}]
        reply = {"role": "assistant", "content": "REPLY"}
        prompt = self.render(question)
        before, _, after = self.render([*question, reply], open_reply=False).partition("REPLY")
        gap = before.removeprefix(prompt)
        return prompt, gap if gap.isspace() else "", after

    def after_reply(self, message: dict[str, str]) -> str:
        """The text from the end of one reply, through `message`, to the start of the next."""
        history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        return self.render([*history, message]).partition("REPLY")[2]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
