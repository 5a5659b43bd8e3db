"""RL on the reply to a dialogue's first message, then to its first two, and so on."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from reasonjax.data.problem import Problem
from reasonjax.loop import Experience, Method, Run, Step
from reasonjax.tasks.dialogues.format import by_message
from reasonjax.tasks.task import Task

_ENOUGH, _WINDOW = 0.9, 3  # a mean consistency, over so many steps


def turn_by_turn(run: Run, task: Task, method_of: Callable[[Task], Method]) -> Method:
    """It moves on when the replies so far are consistent, or have had their share of the steps.

    The position is read from the run's metrics, so a resume finds it.
    """
    most = max(len(by_message(problem)) for problem in task.train)

    @functools.cache
    def method_for(messages: int) -> Method:
        return method_of(replace(task, train=[first_messages(one, messages) for one in task.train]))

    def collect(step: Step) -> Experience:
        lines = run.metrics()[-_WINDOW:]
        messages = int(lines[-1]["messages"]) if lines else 1
        scores = [line["reward/consistency"] for line in lines if line["messages"] == messages]
        is_learnt = len(scores) == _WINDOW and np.mean(scores) >= _ENOUGH
        is_due = step.number * most >= messages * run.settings.steps
        messages = min(messages + (is_learnt or is_due), most)
        experience = method_for(messages).collect(step)
        return replace(experience, metrics=experience.metrics | {"messages": messages})

    return replace(method_for(1), collect=collect)


def first_messages(problem: Problem, count: int) -> Problem:
    """Cut short, it has no final state to be graded by."""
    groups = by_message(problem)
    if len(groups) <= count:
        return problem
    turns = [turn for group in groups[:count] for turn in group]
    return replace(problem, answer=None, columns=problem.columns | {"turns": turns})
