"""Give every completion a verdict."""

from collections.abc import Sequence

from reasonjax.data.problem import Problem
from reasonjax.sampler import Completion
from reasonjax.sharding import hosts
from reasonjax.tasks.task import Task, Verdict
from reasonjax.text.markers import split_thought


def judge(
    task: Task, problems: Sequence[Problem], groups: Sequence[Sequence[Completion]]
) -> list[list[Verdict]]:
    """A verdict for each completion of each problem, the same on every host.

    A completion that ran out of tokens is "truncated", whatever its text seems to answer.
    """
    finished = [
        (problem, _graded(completion))
        for problem, group in zip(problems, groups, strict=True)
        for completion in group
        if completion.stop_reason != "length"
    ]
    verdicts = iter(check(task, finished))
    return [
        [Verdict("truncated") if c.stop_reason == "length" else next(verdicts) for c in group]
        for group in groups
    ]


def _graded(completion: Completion) -> str:
    if completion.outcome is not None:
        return completion.outcome
    return split_thought(completion.text).answer


def check(task: Task, responses: list[tuple[Problem, str]]) -> list[Verdict]:
    """Each host checks its share, so that all agree even where a deadline decides."""

    def check_share(share: list[tuple[Problem, str]]) -> list[tuple[str, str | None]]:
        verdicts = task.check([problem for problem, _ in share], [text for _, text in share])
        return [(verdict.category, verdict.answer) for verdict in verdicts]

    return [Verdict(*fields) for fields in hosts.share_map(check_share, responses)]
