"""From settings to a toolbox."""

import dataclasses
import inspect
from collections.abc import Sequence
from pathlib import Path

from reasonjax.actions import local, mail, web
from reasonjax.actions.action import Action, from_function, plain
from reasonjax.actions.contexts import Context, Library, read_context, read_contexts
from reasonjax.actions.settings import ActionSettings, LiveActionSettings
from reasonjax.actions.toolbox import Toolbox
from reasonjax.data.texts import read_text
from reasonjax.errors import UserError, unknown
from reasonjax.resources import load_script


def load_toolbox(
    settings: ActionSettings, confirm: mail.Confirm = lambda message: False
) -> Toolbox | None:
    """None if the settings offer nothing. Only `LiveActionSettings` can reach outside.

    A function runs the definition that has its name, wherever that is, and is otherwise global.
    """
    settings.check_limits()
    files = [Path(name) for name in settings.actions if name not in ("calculate", "email")]
    for file in files:
        if file.suffix.lower() not in (".py", ".json", ".jsonl"):
            raise unknown("--actions", str(file), ["calculate", "email", "FILE.py", "FILE.json"])
    functions = _unique([one for file in files if file.suffix == ".py" for one in _functions(file)])
    texts = [file for file in files if file.suffix != ".py"]
    texts += [Path(settings.context)] if settings.context else []
    read = [read_context(read_text(file), file) for file in texts]
    for file in (file for file, found in zip(texts, read, strict=True) if not any(found)):
        raise UserError(f"{file} is empty. Write a context or definitions in it.")
    defined = _unique([action for _, actions in read for action in actions])
    folder = read_contexts(settings.contexts) if settings.contexts else {}
    built_in = _built_in(settings, confirm)
    if not (files or read or folder or built_in):
        return None

    def connected(actions: Sequence[Action]) -> list[Action]:
        runs = (functions.get(plain(action.name), action).run for action in actions)
        return [dataclasses.replace(one, run=run) for one, run in zip(actions, runs, strict=True)]

    contexts = [
        Context.of(text, connected(own), Path(name).stem) for name, (text, own) in folder.items()
    ]
    taken = {*defined, *(plain(action.name) for one in contexts for action in one.actions)}
    actions = connected(list(defined.values())) + [
        functions[n] for n in functions if n not in taken
    ]
    background = "\n".join(filter(None, (text for text, _ in read)))
    return Toolbox(background, actions, built_in, Library(contexts) if contexts else None, settings)


def _functions(file: Path) -> list[Action]:
    module = load_script(file.expanduser())
    found = [
        from_function(item)
        for name, item in vars(module).items()
        if inspect.isfunction(item) and item.__module__ == module.__name__ and name[0] != "_"
    ]
    if not found:
        raise UserError(f"{file} defines no function to offer as an action.")
    return found


def _unique(actions: list[Action]) -> dict[str, Action]:
    named: dict[str, Action] = {}
    for action in actions:
        if named.setdefault(plain(action.name), action) is not action:
            raise UserError(f"Two actions are called {action.name}. Give each its own name.")
    return named


def _built_in(settings: ActionSettings, confirm: mail.Confirm) -> list[Action]:
    live = settings if isinstance(settings, LiveActionSettings) else None
    actions = [local.CALCULATE] if "calculate" in settings.actions else []
    if settings.files:
        actions.append(local.file_opener(settings.files))
    if live and live.search_url:
        if settings.corpus:
            raise UserError("Search has one source. Give --search-url or --corpus, not both.")
        actions.append(web.web_search(live.search_url, settings.action_seconds))
    elif settings.corpus:
        actions.append(local.corpus_search(settings.corpus))
    if "email" in settings.actions or (live and live.smtp):
        actions.append(mail.live_mailer(live, confirm) if live else mail.PRETENDED)
    return actions
