"""Any task can offer actions."""

from dataclasses import replace
from functools import partial

from reasonjax.actions.settings import ActionSettings
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.tasks.dialogues.format import episode
from reasonjax.tasks.task import Task


def with_actions(task: Task, settings: object) -> Task:
    """With the actions that `settings` offer, described in each problem's system prompt."""
    if not isinstance(settings, ActionSettings):
        if task.episode:
            raise UserError(
                f"{task.name} holds dialogues. Use them with sft, grpo, think-act or eval."
            )
        return task

    from reasonjax.actions.load import load_toolbox

    toolbox = load_toolbox(settings)
    if task.episode:
        if toolbox:
            raise UserError(
                "Dialogues bring their own actions. Leave out the flags that offer more."
            )
        return replace(task, episode=partial(episode, limits=settings))
    if toolbox is None:
        return task
    told = partial(with_system, text=toolbox.system_prompt())
    train, held_out = (list(map(told, problems)) for problems in (task.train, task.held_out))
    return replace(task, train=train, held_out=held_out, episode=lambda problem: toolbox.episode())


def with_system(problem: Problem, text: str) -> Problem:
    """`text` goes before any system message that it has."""
    prompt = problem.prompt
    first, *rest = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if first["role"] == "system":
        return replace(problem, prompt=[first | {"content": f"{text}\n{first['content']}"}, *rest])
    return replace(problem, prompt=[{"role": "system", "content": text}, first, *rest])
